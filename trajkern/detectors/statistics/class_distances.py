"""Places an input among the classes, under one covariance with a ridge."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored, uses
from trajkern.detectors.framework.batch import UNIT_FEATURES
from trajkern.detectors.statistics.gaussians import FeatureMoments
from trajkern.detectors.statistics.moments import ClassMoments, RoundedClassMoments
from trajkern.ops import Mahalanobis, fused
from trajkern.ops.mahalanobis.whitening import inverse_cholesky
from trajkern.ops.paths import PathProjector, unit

_PRIOR = 2.0
"""This many times a covariance's trace, over the number of rows, is added to its diagonal."""
_ROUNDING = 1e-10
"""Unit vectors whose variances sum to less than this differ only by rounding."""
_LARGEST_EXPONENT = 15
_SHORTEST_AXIS = 0.25
"""Squared lengths are floored at this share of their median, as a class near the centre would give only noise."""


def with_ridge(covariance: Tensor, rows: int, trace: float | None = None) -> Tensor:
    """Returns a positive definite copy of the covariance of `rows` rows. `trace` replaces its own as the scale."""
    result = covariance.clone()
    result.diagonal().add_(_PRIOR * (trace or float(covariance.trace()) or 1.0) / rows)
    return result


class Nearest(NamedTuple):
    """This holds each row's squared Mahalanobis distance to its nearest class, and that class."""

    distance: Tensor
    classes: Tensor


class RoundedMoments(FeatureMoments, kind="rounded-moments"):
    """This component accumulates moments that are exact enough for a covariance with a ridge."""

    sums: ClassMoments = accumulated(
        lambda _, fitting: RoundedClassMoments(fitting.layout["features"][0], fitting.device, fitting.class_index)
    )


class ClassDistances(Component, kind="class-distances"):
    """This component evaluates to the `Nearest` class mean, among the features or their unit vectors."""

    unit: bool

    moments: FeatureMoments = uses(lambda self: (RoundedMoments if self.unit else FeatureMoments)(unit=self.unit))
    op: Mahalanobis = stored()

    def finish(self, fitting: Fitting) -> None:
        means, covariance = self.moments.result().finish()
        # With one row to a class there is no spread within them, so the spread between them sets the scale.
        variances = covariance.diagonal() if covariance.trace() > 0 else means.var(0, correction=0)
        if self.unit:
            trace = max(float(variances.sum()), _ROUNDING)
            factor = inverse_cholesky(with_ridge(covariance, fitting.rows, trace))
        else:
            # Raw columns may be in any units, so each gets a ridge of its own size.
            varies = variances.sqrt() > 1e-12 * means.abs().amax(0)
            spreads = variances.where(varies, float(variances[varies].mean().nan_to_num(1))).sqrt()
            correlations = with_ridge(covariance / spreads / spreads[:, None], fitting.rows, len(spreads))
            factor = inverse_cholesky(correlations) / spreads
            if (spreads.log10().abs() < _LARGEST_EXPONENT).all():  # the kernels take no float64 factor
                factor = factor.float()
        self.op = Mahalanobis.from_state_dict({"means": means, "factor": factor})

    def evaluate(self, batch: Batch) -> Nearest:
        return Nearest(*self.op.nearest(batch.unit_features if self.unit else batch.features))


class Contrasts(NamedTuple):
    """These set an input x against its nearest class mean μ_c and the centre μ of all rows. Higher is more unusual.

    Attributes:
        relative: The distance to μ_c, less the distance to the Gaussian of all rows.
        shortfall: How far x falls short of μ_c on the way from μ: 0 at μ_c, and 1 at μ.
        angle: Minus the cosine between x − μ and μ_c − μ, after whitening.
    """

    relative: Tensor
    shortfall: Tensor
    angle: Tensor


class ClassContrasts(Component, kind="class-contrasts"):
    """This component evaluates to the `Contrasts` of the unit features. They need two classes or more to mean anything.

    The Gaussian of all rows differs from a class's only along the class means, so no second whitening is needed.
    """

    distances: ClassDistances = uses(lambda _: ClassDistances(unit=True))
    centre: Tensor = stored()
    between: Tensor = stored()
    """The squared length of (x − μ) times this matrix is what the spread between classes takes off its distance."""
    axes: Tensor = stored()
    """This holds Σ⁻¹(μ_c − μ) for each class."""
    lengths: Tensor = stored()
    """This (C, 2) tensor holds each class's squared distance from μ, as it is and floored."""

    def finish(self, fitting: Fitting) -> None:
        state, shares = self.distances.op.state_dict(), self.distances.moments.result().shares
        centre, factor = shares @ state["means"], state["factor"]
        whitened = (state["means"] - centre).float() @ factor.T
        weighted = whitened * shares.sqrt()[:, None]
        if len(weighted) > len(factor):
            weighted = torch.linalg.qr(weighted, mode="r").R
        # Woodbury's identity: I − (I + BᵀB)⁻¹ = Bᵀ(I + BBᵀ)⁻¹B.
        inner = weighted @ weighted.T
        inner.diagonal().add_(1 + 1e-12 * inner.trace())
        between = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), weighted, upper=False)
        lengths = whitened.square().sum(1)
        floored = lengths.clamp_min(_SHORTEST_AXIS * lengths.median())
        self.centre, self.between = centre.float(), (between.float() @ factor).T.contiguous()
        self.axes, self.lengths = whitened @ factor, torch.stack([lengths, floored.where(floored > 0, 1)], 1)

    def evaluate(self, batch: Batch) -> Contrasts:
        return self.of(self.offsets(batch), self.projected(batch), *batch[self.distances])

    def offsets(self, batch: Batch) -> Tensor:
        """Returns x − μ. The same kernel gives the batch its unit features, if it has none yet."""
        unit_features, offsets = batch.once((self, "offsets"), lambda: self._directions(batch.features))
        batch.once(UNIT_FEATURES, lambda: unit_features)
        return offsets

    def projected(self, batch: Batch) -> Tensor:
        """Returns x − μ times `between`."""
        if not (offsets := self.offsets(batch)).is_cpu:
            return offsets @ self.between
        # Unlike torch's product, this gives the same bits for any batch.
        return self._project([offsets], [self.between], unit_states=False)[:, 0]

    def of(self, offsets: Tensor, projected: Tensor, distance: Tensor, classes: Tensor) -> Contrasts:
        """Computes the result in a form that can be part of a `fused` method."""
        lengths = self.lengths.index_select(0, classes)
        length, floored = lengths[:, 0], lengths[:, 1]
        along = (self.axes.index_select(0, classes) * offsets).sum(1)
        farther = length - 2 * along  # by how much μ_c is farther than μ, under a class's covariance
        angle = -along / ((distance - farther).clamp_min(1e-6) * floored).sqrt()
        return Contrasts(projected.square().sum(1) + farther, (length - along) / floored, angle)

    @fused
    def _directions(self, features: Tensor) -> tuple[Tensor, Tensor]:
        unit_features = unit(features)
        return unit_features, unit_features.float() - self.centre

    @cached_property
    def _project(self) -> PathProjector:
        return PathProjector()
