"""Class means and their pooled covariance, from a stream, in float64."""

import torch
from torch import Tensor

_BAND = 256


def sum_by_class(sums: Tensor, classes: Tensor, rows: Tensor) -> Tensor:
    """Add each row to its class's, in place."""
    # On a GPU, index_add_ sums in an order that changes from run to run; index_put_ does not.
    return sums.index_add_(0, classes, rows) if rows.is_cpu else sums.index_put_((classes,), rows, accumulate=True)


class ClassMeans:
    """The running mean of each class, for rows of any shape."""

    def __init__(self, row_shape: tuple[int, ...], device: torch.device) -> None:
        self.counts = torch.zeros(0, dtype=torch.float64, device=device)
        self.means = torch.zeros(0, *row_shape, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Merge in float64 rows (Chan, Golub and LeVeque's update), with no sum of raw squares to cancel.

        Returns each row's place among the classes present, and for each of those a centre: the rows' scatter about
        their centres is what they add to the pooled scatter, the move of the means included.
        """
        present, place, counts = classes.unique(return_inverse=True, return_counts=True)
        if (new_classes := int(present[-1]) + 1 - len(self.counts)) > 0:
            self.counts = torch.cat([self.counts, self.counts.new_zeros(new_classes)])
            self.means = torch.cat([self.means, self.means.new_zeros(new_classes, *rows.shape[1:])])
        column = (-1, *[1] * (rows.ndim - 1))
        before, added = self.counts[present].view(column), counts.view(column)
        means = sum_by_class(rows.new_zeros(len(present), *rows.shape[1:]), place, rows) / added
        shifts = means - self.means[present]
        self.means[present] += shifts * (added / (before + added))
        self.counts[present] += counts
        return place, means.addcmul_(shifts, (before / (before + added)).sqrt())


class ClassMoments:
    """Memory is O(C·D + D²), however many rows there are."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._classes = ClassMeans((width,), device)
        self._scatter = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, classes: Tensor) -> None:
        rows = rows.double()
        place, centres = self._classes.add(rows, classes)
        deviations = centres[place].sub_(rows)
        for first in range(0, rows.shape[1], _BAND):  # the upper triangle alone
            band = slice(first, first + _BAND)
            self._scatter[band, first:].addmm_(deviations[:, band].T, deviations[:, first:])

    @property
    def means(self) -> Tensor:
        return self._classes.means

    @property
    def covariance(self) -> Tensor:
        """About each row's class mean, with divisor N."""
        return (self._scatter.triu() + self._scatter.triu(1).T) / self._classes.counts.sum()

    def background(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of all rows, whatever their class."""
        shares = self._classes.counts / self._classes.counts.sum()
        mean = self.means[0] + shares @ (self.means - self.means[0])  # exact in a constant column
        between = (self.means - mean) * shares.sqrt()[:, None]
        return mean, torch.addmm(self.covariance, between.T, between)
