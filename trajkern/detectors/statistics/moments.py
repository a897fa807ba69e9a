"""Accumulates means and covariances, in float64."""

from typing import Any

import torch
from torch import Tensor

from trajkern.core.sampling import ClassIndex
from trajkern.core.tensors import checked_count, restored_like

_BAND = 256
_BLOCK_ROWS = 512


def cached_blocks(rows: Tensor) -> tuple[Tensor, ...]:
    """Cuts rows on the CPU into blocks whose float64 copies reuse memory, as mapping more costs more than using it."""
    return rows.split(_BLOCK_ROWS) if rows.is_cpu else (rows,)


def sum_by_class(sums: Tensor, classes: Tensor, rows: Tensor) -> Tensor:
    """Adds each row to its class's row of `sums`, in place, and returns `sums`."""
    # On a GPU, index_add_ sums in an order that changes from run to run; index_put_ does not.
    return sums.index_add_(0, classes, rows) if rows.is_cpu else sums.index_put_((classes,), rows, accumulate=True)


class RowMean:
    """This statistic is the mean of all rows, which may have any shape."""

    def __init__(self, row_shape: tuple[int, ...], device: torch.device) -> None:
        self._sum, self._count = torch.zeros(row_shape, dtype=torch.float64, device=device), 0

    def add(self, rows: Tensor) -> None:
        """Takes in rows, which are summed in their own dtype before they join the float64 total."""
        self._sum += rows.sum(0)
        self._count += len(rows)

    def merge(self, other: "RowMean") -> None:
        self._sum += other._sum.to(self._sum.device)
        self._count += other._count

    def finish(self) -> Tensor:
        return self._sum / self._count

    def state_dict(self) -> dict[str, Any]:
        return {"sum": self._sum.to("cpu", copy=True), "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sum, self._count = restored_like(state["sum"], self._sum), checked_count(state["count"])


class ClassMeans:
    """This statistic is the mean of each class, for rows of any shape. On paths, the means are the class routes.

    Args:
        row_shape: The shape of one row.
        device: Where the rows are.
        class_index: The index that numbered the labels. Shares of the data that meet the labels in different orders
            number them differently, so `merge` matches classes by label, and adds new labels to this index.
            Statistics that have one index keep one numbering. Without an index, classes are matched by number.
    """

    def __init__(self, row_shape: tuple[int, ...], device: torch.device, class_index: ClassIndex | None = None) -> None:
        self.class_index = class_index
        self.counts = torch.zeros(0, dtype=torch.float64, device=device)
        self.means = torch.zeros(0, *row_shape, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Takes in rows and their class numbers.

        Returns each row's place among the classes present, and a centre for each of those classes. The rows' scatter
        about their centres is what they add to the pooled scatter, the move of the means included.
        """
        rows = rows.double()
        present, place, counts = classes.unique(return_inverse=True, return_counts=True)
        counts = self._column(counts)
        means = sum_by_class(rows.new_zeros(len(present), *rows.shape[1:]), place, rows) / counts
        shifts, earlier_share = self._combine(present, counts, means)
        return place, means.addcmul_(shifts, earlier_share.sqrt())

    def merge(self, other: "ClassMeans") -> Tensor:
        """Takes in the rows of another `ClassMeans`.

        Returns a weighted gap between the two means of each class. The gaps' outer products are what the pooled
        scatter gains, besides the other's own scatter.
        """
        present = other.counts.nonzero()[:, 0]
        counts, means = (values[present].to(self.means.device) for values in (self._column(other.counts), other.means))
        if self.class_index is not None and other.class_index is not None:
            numbers = self.class_index.numbers
            own = [numbers.setdefault(label, len(numbers)) for label in other.class_index.numbers]
            present = present.new_tensor(own)[present]
        elif self.class_index is not other.class_index:
            raise ValueError("classes cannot be matched when only one of the two statistics has a class index")
        shifts, earlier_share = self._combine(present.to(self.means.device), counts, means)
        return shifts * (earlier_share * counts).sqrt()

    def finish(self) -> Tensor:
        """Returns the means, by class number. A number that had no rows has a mean of zero."""
        return self.means.clone()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts.to("cpu", copy=True), "means": self.means.to("cpu", copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        classes = len(state["counts"] if self.class_index is None else self.class_index.numbers)
        self.counts = restored_like(state["counts"], self.counts, classes)
        self.means = restored_like(state["means"], self.means, classes)
        if (state["counts"] < 0).any():
            raise ValueError("a saved class has a negative count")

    def _combine(self, classes: Tensor, counts: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Applies Chan, Golub and LeVeque's update, which has no sum of raw squares to cancel.

        Returns how far the given means are from the earlier ones, and the earlier rows' share of each class.
        """
        if len(classes) and (new_classes := int(classes.max()) + 1 - len(self.counts)) > 0:
            self.counts = torch.cat([self.counts, self.counts.new_zeros(new_classes)])
            self.means = torch.cat([self.means, self.means.new_zeros(new_classes, *means.shape[1:])])
        before, shifts = self._column(self.counts[classes]), means - self.means[classes]
        self.means[classes] += shifts * (counts / (before + counts))
        self.counts[classes] += counts.flatten()
        return shifts, before / (before + counts)

    def _column(self, counts: Tensor) -> Tensor:
        return counts.view(-1, *[1] * (self.means.ndim - 1))


class ClassMoments:
    """This statistic is the class means and their pooled covariance, in O(C·D + D²) memory for any number of rows.

    It takes (N, `width`) rows, and uses `class_index` as `ClassMeans` does.
    """

    def __init__(self, width: int, device: torch.device, class_index: ClassIndex | None = None) -> None:
        self._classes = ClassMeans((width,), device, class_index)
        self._scatter = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, classes: Tensor) -> None:
        rows = rows.double()
        place, centres = self._classes.add(rows, classes)
        self._add_scatter(centres[place].sub_(rows))

    def merge(self, other: "ClassMoments") -> None:
        self._add_scatter(self._classes.merge(other._classes))
        self._scatter += other._scatter.to(self._scatter.device)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Returns the (C, D) means and the (D, D) pooled covariance."""
        return self._classes.finish(), self.covariance

    def state_dict(self) -> dict[str, Any]:
        """Returns the class means and counts, and the upper triangle of the scatter, row by row."""
        rows = [row[first:] for first, row in enumerate(self._scatter.cpu())]
        return self._classes.state_dict() | {"scatter": torch.cat(rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._classes.load_state_dict(state)
        width = len(self._scatter)
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        values = restored_like(state["scatter"], like, width * (width + 1) // 2)
        self._scatter = like.new_zeros(width, width).masked_scatter_(self._upper_triangle(), values).to(self._scatter)

    def _upper_triangle(self) -> Tensor:
        return torch.ones(self._scatter.shape, dtype=torch.bool, device="cpu").triu_()

    @property
    def counts(self) -> Tensor:
        return self._classes.counts

    @property
    def means(self) -> Tensor:
        return self._classes.means

    @property
    def shares(self) -> Tensor:
        """Returns each class's share of the rows."""
        return self._classes.counts / self._classes.counts.sum()

    @property
    def covariance(self) -> Tensor:
        """Returns the covariance about each row's class mean, with divisor N."""
        covariance = self._scatter / self._classes.counts.sum()
        for first in range(0, len(covariance), _BAND):  # a band at a time, as a whole transpose misses the cache
            band, later = slice(first, first + _BAND), slice(first + _BAND, None)
            covariance[band, band] = covariance[band, band].triu() + covariance[band, band].triu(1).T
            covariance[later, band] = covariance[band, later].T
        return covariance

    def background(self) -> tuple[Tensor, Tensor]:
        """Returns the mean and covariance of all rows, whatever their class."""
        shares = self.shares
        mean = self.means[0] + shares @ (self.means - self.means[0])  # exact in a constant column
        between = (self.means - mean) * shares.sqrt()[:, None]
        return mean, torch.addmm(self.covariance, between.T, between)

    def _add_scatter(self, deviations: Tensor) -> None:
        for first in range(0, deviations.shape[1], _BAND):  # the upper triangle alone
            band = slice(first, first + _BAND)
            self._scatter[band, first:].addmm_(deviations[:, band].T, deviations[:, first:])


class RoundedClassMoments(ClassMoments):
    """This statistic multiplies its centred rows in float32, in half the time. A ridge far outweighs the rounding."""

    def add(self, rows: Tensor, classes: Tensor) -> None:
        place, centres = self._classes.add(rows, classes)
        deviations = centres.to(rows.dtype).index_select(0, place).sub_(rows)
        for first in range(0, deviations.shape[1], _BAND):
            band = slice(first, first + _BAND)
            self._scatter[band, first:] += deviations[:, band].T @ deviations[:, first:]
