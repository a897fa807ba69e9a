"""Fits the class Gaussians behind the Mahalanobis detectors, and behind the choice of a class route."""

from dataclasses import field
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.core.checks import warn_small_data
from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored, uses
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.ops import Mahalanobis

_PLENTY_ROWS_PER_DIMENSION = 2


class Nearest(NamedTuple):
    """This holds each row's nearest class, and its squared distances to that and to the Gaussian of all rows."""

    distance: Tensor
    classes: Tensor
    background_distance: Tensor | None = None


class FeatureMoments(Component, kind="feature-moments"):
    """This component accumulates the moments that `Gaussians` factors. It stores nothing for scoring."""

    needs = ("features",)

    unit: bool

    sums: ClassMoments = accumulated(
        lambda _, fitting: ClassMoments(fitting.layout["features"][0], fitting.device, fitting.class_index)
    )

    def update(self, batch: Batch) -> None:
        self.sums.add(batch.unit_features if self.unit else batch.features, batch.classes)

    def result(self) -> ClassMoments:
        return self.sums


class Gaussians(Component, kind="gaussians"):
    """This component fits a mean for each class and one covariance, to the features or to their unit vectors."""

    unit: bool
    shrink: bool = False
    """If set, the covariances are shrunk when the rows are too few to estimate them."""
    prior: float = 0
    """This many times the covariance's trace, over the number of rows, is added to its diagonal."""
    background: bool = field(default=False, compare=False)
    """If set, one Gaussian of all the rows is fitted too."""

    moments: FeatureMoments = uses(lambda self: FeatureMoments(unit=self.unit))
    op: Mahalanobis = stored()

    def absorb(self, other: "Gaussians") -> None:
        self.__dict__["background"] |= other.background

    def simplify(self, fitting: Fitting) -> None:
        if fitting.rows - fitting.class_count >= _PLENTY_ROWS_PER_DIMENSION * fitting.layout["features"][0]:
            self.__dict__["shrink"] = False

    def finish(self, fitting: Fitting) -> None:
        self.op = factor(
            self.moments.result(), fitting, shrink=self.shrink, background=self.background, prior=self.prior
        )

    def evaluate(self, batch: Batch) -> Nearest:
        features = batch.unit_features if self.unit else batch.features
        return Nearest(*(self.op.nearest_and_background(features) if self.background else self.op.nearest(features)))


def factor(
    moments: ClassMoments, fitting: Fitting, *, shrink: bool = False, background: bool = False, prior: float = 0
) -> Mahalanobis:
    """Builds the Mahalanobis op from the moments, and warns if it ignores directions for want of rank."""
    (means, covariance), overall = moments.finish(), moments.background() if background else None
    width, freedom = len(covariance), fitting.rows - fitting.class_count
    if shrink:
        amount = oracle_shrinkage(covariance, freedom)
        # One ridge for both Gaussians, so that their distances still cancel where the classes do not differ.
        ridge = amount * covariance.diagonal().mean() * torch.eye(width, dtype=torch.float64, device=covariance.device)
        if overall is not None:
            overall = (overall[0], overall[1] - amount * covariance + ridge)
        covariance = (1 - amount) * covariance + ridge
    if prior:
        # With one row to a class there is no spread within them, so the spread between them sets the scale.
        trace = float(covariance.trace()) or float(moments.background()[1].trace())
        ridge = prior * trace / fitting.rows * torch.eye(width, dtype=torch.float64, device=covariance.device)
        covariance, overall = covariance + ridge, overall and (overall[0], overall[1] + ridge)
    # A dead SiLU unit is tiny but never 0. Whitened, its heavy tail would outweigh every other feature.
    op = Mahalanobis(means, covariance, overall, rtol=width * torch.finfo(torch.float64).eps)
    if (rank := op.rank if shrink or prior else min(op.rank, freedom)) < width:
        warn_small_data(
            f"the covariance of {fitting.rows} rows has rank {rank} in {width} dimensions; the other directions are "
            "ignored. To catch inputs that differ there, fit on more varied rows, or use knn"
        )
    return op


def oracle_shrinkage(covariance: Tensor, freedom: int) -> float:
    """Returns the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero, which needs no second pass."""
    squares, trace_squared = float(covariance.square().sum()), float(covariance.trace()) ** 2
    denominator = (freedom + 1) * (squares - trace_squared / len(covariance))
    return min(1.0, (squares + trace_squared) / denominator) if denominator > 0 else 1.0
