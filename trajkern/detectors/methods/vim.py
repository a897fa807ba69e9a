"""Scores the distance from the principal subspace, alone or, in virtual-logit matching, with the energy."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, warn_small_data, warn_unsuitable, within
from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.detectors.statistics.moments import ClassMoments, RoundedClassMoments
from trajkern.io.store import ActivationStore

_FLOAT32_RESOLUTION = 1e-5
"""Float32 products err by about 1e-7 of the covariance's trace at most, so an eigenvalue over this share is real."""
_LEAST_FLOAT32_TRACE = 1e-25


class PrincipalAxes(Component, kind="principal-axes"):
    """This component finds the axes of the second moment about −W⁺b, where every logit is 0, and stores that point.

    It multiplies the rows in float32, and again in float64 only if it is asked for axes that float32 cannot resolve.
    """

    head: LinearHead = uses(lambda _: LinearHead())
    origin: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        self._rows = ActivationStore()  # α needs the axes, which only the whole stream gives
        self._moments: ClassMoments = RoundedClassMoments(fitting.layout["features"][0], fitting.device)
        self._top_logits = 0.0

    def update(self, batch: Batch) -> None:
        self._rows.add(Activations(batch.features))
        self._add(batch.features)
        self._top_logits += float(batch[self.head].amax(1).sum())

    def finish(self, fitting: Fitting) -> None:
        self._origin = -_least_squares(self.head.weight.double(), self.head.bias.double())
        self.origin = self._origin.float()
        self._axes, self._rank = self._decompose()

    def result(self, dim: int) -> tuple[Tensor, int, float]:
        """Returns the axes from least to most important, the rank of the data, and the sum of its top logits.

        A rank over `dim` may be only a lower bound.
        """
        if self._rank <= dim and isinstance(self._moments, RoundedClassMoments):
            self._moments = ClassMoments(len(self.origin), self.origin.device)
            for rows in self.rows():
                self._add(rows)
            self._axes, self._rank = self._decompose()
        return self._axes, self._rank, self._top_logits

    def _add(self, rows: Tensor) -> None:
        self._moments.add(rows, rows.new_zeros(len(rows), dtype=torch.int64))

    def _decompose(self) -> tuple[Tensor, int]:
        (mean,), covariance = self._moments.finish()
        floor = 0.0
        if isinstance(self._moments, RoundedClassMoments):
            if not _LEAST_FLOAT32_TRACE < (trace := float(covariance.trace())) < math.inf:
                return covariance[:0], 0
            floor = _FLOAT32_RESOLUTION * trace
        values, axes = torch.linalg.eigh(covariance.addr_(mean - self._origin, mean - self._origin))
        return axes, int((values > max(floor, 1e-12 * float(values[-1]))).sum())

    def rows(self) -> Iterator[Tensor]:
        return (Batch(chunk).features.to(self.origin.device) for chunk in self._rows)


def _least_squares(weight: Tensor, bias: Tensor) -> Tensor:
    """Returns W⁺b, computed through the smaller Gram matrix, which is quicker than an SVD."""
    wide = len(weight) <= weight.shape[1]
    # The head came in float32, so smaller singular values are only its rounding.
    cutoff = (16 * torch.finfo(torch.float32).eps) ** 2
    inverse = torch.linalg.pinv(weight @ weight.T if wide else weight.T @ weight, rtol=cutoff, hermitian=True)
    return inverse @ bias @ weight if wide else inverse @ (bias @ weight)


class Subspace(Detector):
    """This base finds the principal subspace of the training features, and measures the distance from it."""

    default_dim: ClassVar[int]

    dim: int | None = None

    axes: PrincipalAxes = uses(lambda _: PrincipalAxes())
    basis: Tensor = stored()
    """This spans the principal subspace or its complement, whichever is cheaper to apply."""
    is_complement: bool = stored()

    def check_settings(self) -> None:
        check_count("dim", self.dim, allow_none=True)

    def finish(self, fitting: Fitting) -> None:
        usual = self.default_dim
        axes, rank, self._top_logits = self.axes.result(self.dim or usual)
        if rank < 2:
            raise TooLittleDataError(
                f"{self.name} needs training features that span two dimensions, but these span {rank}"
            )
        # Beyond the rank, the residual is only rounding. Just below it, it is little more.
        if self.dim is None and rank <= usual:
            warn_small_data(f"dim shrinks from {usual} to {rank // 2}, half the rank of the training features")
        default = usual if rank > usual else rank // 2
        dim = within("dim", self.dim, default, rank - 1, f"that leave a residual in features of rank {rank}")
        self.is_complement = len(axes) - dim <= 2 * dim
        self.basis = (axes[:, :-dim] if self.is_complement else axes[:, -dim:]).float().contiguous()

    def _residual(self, features: Tensor) -> Tensor:
        offsets = (features - self.axes.origin).float()
        along = offsets @ self.basis
        return (along if self.is_complement else offsets.addmm_(along, self.basis.T, alpha=-1)).norm(dim=1)


@register("vim")
class VirtualLogit(Subspace):
    """Scores the energy, minus a multiple of the features' distance from their principal subspace.

    Args:
        dim: The subspace's dimension. None means 256, or half the features' rank if that rank is 256 or less.
    """

    grid = {"dim": (256, 1000)}
    default_dim = 256

    alpha: float = stored()

    def finish(self, fitting: Fitting) -> None:
        super().finish(fitting)
        self.alpha = self._top_logits / sum(float(self._residual(rows).sum()) for rows in self.axes.rows())
        if self.alpha <= 0:
            warn_unsuitable("the top logits are negative on average, so vim counts a large residual as in-distribution")

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(batch[self.axes.head]) - self.alpha * self._residual(batch.features)


@register("residual")
class Residual(Subspace):
    """Scores minus the features' distance from their principal subspace, which is the second term of `vim` alone.

    Args:
        dim: The subspace's dimension. None means 512, or half the features' rank if that rank is 512 or less.
    """

    default_dim = 512

    def evaluate(self, batch: Batch) -> Tensor:
        return -self._residual(batch.features)
