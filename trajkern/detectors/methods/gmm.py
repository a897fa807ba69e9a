"""Fits a Gaussian with a covariance of its own to each class, and scores the likelihood of their mixture."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from trajkern.core.checks import check_positive, warn_small_data
from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored
from trajkern.detectors.statistics.moments import ClassMoments


@register("gmm")
class GaussianMixture(Detector):
    """Scores the log-likelihood under a mixture of one Gaussian for each class, weighted by the classes' sizes.

    Args:
        ridge: What is added to the diagonal of each covariance, in the features' squared units.
    """

    needs = ("features", "labels")

    ridge: float = 1e-6

    means: Tensor = stored()
    factors: list[Tensor] = stored()
    """A class's precision is FᵀF if its F is square. With fewer rows than features, it is (I − FᵀF) / ridge."""
    offsets: list[Tensor] = stored()
    """Each is F times the class's mean."""
    log_peaks: Tensor = stored()

    def check_settings(self) -> None:
        check_positive("ridge", self.ridge)

    def start(self, fitting: Fitting) -> None:
        # A class's rows are kept only until they are as many as the features. From then on, its moments are smaller.
        self._rows: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._moments: dict[int, ClassMoments] = {}

    def update(self, batch: Batch) -> None:
        numbers, counts = batch.classes.unique(return_counts=True)
        groups = batch.classes.argsort(stable=True).split(counts.tolist())
        for number, group in zip(numbers.tolist(), groups, strict=True):
            (kept := self._rows[number]).append(rows := batch.features[group])
            if number not in self._moments and sum(map(len, kept)) >= rows.shape[1]:
                self._moments[number] = ClassMoments(rows.shape[1], rows.device)
            if number in self._moments:
                self._moments[number].add(rows := torch.cat(kept), group.new_zeros(len(rows)))
                kept.clear()

    def finish(self, fitting: Fitting) -> None:
        (width,), classes = fitting.layout["features"], fitting.class_count
        counts, means, factors, log_determinants = zip(*map(self._gaussian, range(classes)), strict=True)
        self.means, self.factors = torch.stack(means), list(factors)
        self.offsets = [factor @ mean for factor, mean in zip(factors, means, strict=True)]
        log_shares = (self.means.new_tensor(counts) / fitting.rows).log()
        self.log_peaks = log_shares - (torch.stack(log_determinants) + width * math.log(2 * math.pi)) / 2
        if few := sum(count <= width for count in counts):
            warn_small_data(
                f"{few} of {classes} classes have no more rows than the {width} features, so gmm's ridge, and not the "
                "data, sets their variance in the other directions: prefer mds or default"
            )

    def evaluate(self, batch: Batch) -> Tensor:
        rows = batch.features.double()  # dividing by the ridge would magnify float32's rounding a millionfold
        squares = rows.square().sum(1, keepdim=True) - 2 * rows @ self.means.T + self.means.square().sum(1)
        distances = []
        for number, (factor, offset) in enumerate(zip(self.factors, self.offsets, strict=True)):
            along = torch.addmm(-offset, rows, factor.T).square_().sum(1)
            distances.append(along if len(factor) == rows.shape[1] else (squares[:, number] - along) / self.ridge)
        return (self.log_peaks - torch.stack(distances, 1) / 2).logsumexp(1)

    def _gaussian(self, number: int) -> tuple[int, Tensor, Tensor, Tensor]:
        """Returns a class's count, its mean, its factor, and the log of its covariance's determinant."""
        if (moments := self._moments.pop(number, None)) is not None:
            count, ((mean,), matrix) = int(moments.counts.sum()), moments.finish()
            right = torch.eye(len(mean), dtype=mean.dtype, device=mean.device)
        else:  # by Woodbury's identity, only the rows' own Gram matrix is factored
            rows = torch.cat(self._rows.pop(number)).double()
            count, mean = len(rows), rows.mean(0)
            right = (rows - mean) / math.sqrt(count)
            matrix = right @ right.T
        matrix.diagonal().add_(self.ridge)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise TooLittleDataError(f"ridge = {self.ridge:g} is lost in the rounding of features this large: raise it")
        log_determinant = 2 * lower.diagonal().log().sum() + (len(mean) - len(lower)) * math.log(self.ridge)
        return count, mean, torch.linalg.solve_triangular(lower, right, upper=False).contiguous(), log_determinant
