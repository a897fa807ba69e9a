"""Measures how far raw features are from their usual values, which their direction alone cannot show."""

from typing import Any

import torch
from torch import Tensor

from trajkern.core.tensors import checked_count, restored_like
from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored
from trajkern.detectors.statistics.moments import cached_blocks

_FEWEST_NONZERO = 10
_ROUNDING = 1e-5


class ColumnMoments:
    """This statistic is the mean and the variance of each column of (N, `width`) rows, and its count of non-zeros."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._count = 0
        self._mean, self._scatter, self._nonzero = torch.zeros(3, width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor) -> None:
        for block in cached_blocks(rows):
            wide = block.to(torch.float64, copy=True)
            mean = wide.mean(0)
            self._combine(len(block), mean, wide.sub_(mean).square_().sum(0), block.sign().abs_().sum(0))

    def merge(self, other: "ColumnMoments") -> None:
        if other._count:
            parts = (part.to(self._mean.device) for part in (other._mean, other._scatter, other._nonzero))
            self._combine(other._count, *parts)

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._mean, self._scatter / self._count, self._nonzero

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "columns": torch.stack([self._mean, self._scatter, self._nonzero]).cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = checked_count(state["count"])
        self._mean, self._scatter, self._nonzero = restored_like(state["columns"], self._mean[None], 3)

    def _combine(self, count: int, mean: Tensor, scatter: Tensor, nonzero: Tensor) -> None:
        shift, share = mean - self._mean, count / (self._count + count)
        self._scatter = self._scatter + scatter + shift.square() * (self._count * share)
        self._mean, self._nonzero, self._count = (
            self._mean + shift * share,
            self._nonzero + nonzero,
            self._count + count,
        )


class Magnitudes(Component, kind="magnitudes"):
    """This component evaluates to two columns: log(1 + the features' mean squared z-score), and their log length."""

    needs = ("features",)

    sums: ColumnMoments = accumulated(lambda _, fitting: ColumnMoments(fitting.layout["features"][0], fitting.device))
    mean: Tensor = stored()
    spread: Tensor = stored()

    def update(self, batch: Batch) -> None:
        self.sums.add(batch.features)

    def finish(self, fitting: Fitting) -> None:
        self.mean, variances, nonzero = self.sums.finish()
        # A channel that is constant, or hardly ever fires, gives no evidence about its scale.
        known = (nonzero >= _FEWEST_NONZERO) & (variances > 0)
        variances = variances.where(known, variances.maximum(variances.mean()))
        spread = variances.sqrt().maximum(_ROUNDING * self.mean.abs())
        self.spread = spread.where(spread > 0, 1)

    def evaluate(self, batch: Batch) -> Tensor:
        return self.of(batch.features)

    def of(self, features: Tensor) -> Tensor:
        """Computes the result in a form that can be part of a `fused` method."""
        features = features.double()  # so that no square overflows
        deviation = ((features - self.mean) / self.spread).square_().mean(1).log1p_()
        length = torch.linalg.vector_norm(features, dim=1).clamp_min_(1e-150).log_()
        return torch.stack([deviation, length], 1).float()
