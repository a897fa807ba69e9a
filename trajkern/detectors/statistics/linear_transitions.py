"""Fits a ridge regression for each step of a path, from sums of products alone."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from trajkern.core.checks import check_count, check_depth
from trajkern.core.sampling import ClassIndex
from trajkern.core.tensors import restored_like
from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored, uses
from trajkern.detectors.framework.batch import KEPT_PREFIX
from trajkern.detectors.statistics.class_distances import ClassDistances, with_ridge
from trajkern.detectors.statistics.moments import ClassMeans, cached_blocks
from trajkern.ops import LinearSurprise, fold_roots


class PathMoments:
    """This statistic is the class routes, and the covariance about them of each block with itself and with the next.

    It takes (N, Σ `widths`) paths, and uses `class_index` as `ClassMeans` does. Its size is linear in the depth.
    """

    def __init__(self, widths: Sequence[int], device: torch.device, class_index: ClassIndex | None = None) -> None:
        self._widths = list(widths)
        self._routes = ClassMeans((sum(widths),), device, class_index)
        self._scatters = [
            torch.zeros(width, width + following, dtype=torch.float64, device=device)
            for width, following in pairwise([*widths, 0])
        ]

    def add(self, paths: Tensor, classes: Tensor) -> None:
        blocks = cached_blocks(paths)
        for block, own in zip(blocks, classes.split(len(blocks[0])), strict=True):
            place, centres = self._routes.add(block, own)
            # Float32 products of centred rows err by far less than the ridge, and take half the time.
            self._add_scatter(centres.to(block.dtype).index_select(0, place).sub_(block))

    def merge(self, other: "PathMoments") -> None:
        self._add_scatter(self._routes.merge(other._routes))
        for own, theirs in zip(self._scatters, other._scatters, strict=True):
            own += theirs.to(own.device)

    def finish(self) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns the routes, the L covariances of the blocks, and the L−1 covariances of a block with the next."""
        rows = self._routes.counts.sum()
        own = [scatter[:, : len(scatter)] / rows for scatter in self._scatters]
        return self._routes.finish(), own, [scatter[:, len(scatter) :] / rows for scatter in self._scatters[:-1]]

    def state_dict(self) -> dict[str, Any]:
        return self._routes.state_dict() | {"scatters": [scatter.to("cpu", copy=True) for scatter in self._scatters]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._routes.load_state_dict(state)
        self._scatters = [restored_like(*pair) for pair in zip(state["scatters"], self._scatters, strict=True)]

    def _add_scatter(self, deviations: Tensor) -> None:
        for first, scatter in zip(accumulate(self._widths, initial=0), self._scatters, strict=False):
            pair = deviations[:, first : first + scatter.shape[1]]
            scatter += pair[:, : len(scatter)].T @ pair


class LinearTransitions(Component, kind="linear-transitions"):
    """This component evaluates to the (N, L−1) terms of the surprise, with a matrix as each step's predictor.

    The path is the states' signed square roots at unit length, folded to at most `width` columns a block.
    """

    needs = ("states",)

    width: int
    unit: bool = True
    """This says which `ClassDistances` picks the route."""

    classes: ClassDistances = uses(lambda self: ClassDistances(unit=self.unit))
    sums: PathMoments = accumulated(
        lambda self, fitting: PathMoments(
            [min(width, self.width) for width in fitting.layout["states"]], fitting.device, fitting.class_index
        )
    )
    op: LinearSurprise = stored()

    def check_settings(self) -> None:
        check_count("width", self.width)

    def start(self, fitting: Fitting) -> None:
        check_depth(len(fitting.layout["states"]))

    def update(self, batch: Batch) -> None:
        self.sums.add(self._path(batch), batch.classes)

    def finish(self, fitting: Fitting) -> None:
        self.op = linear_surprise(self.sums, fitting.rows)

    def evaluate(self, batch: Batch) -> Tensor:
        return self.op(self._path(batch), batch[self.classes].classes)

    def held_out_fields(self, batch: Batch) -> dict[str, list[Tensor]]:
        return {self._kept_key: [batch.once(self._kept_key, lambda: self._path(batch))]}

    @property
    def _kept_key(self) -> str:
        return f"{KEPT_PREFIX}path(width={self.width})"

    def _path(self, batch: Batch) -> Tensor:
        kept = batch.acts.readings.get(self._kept_key)
        return kept[0] if kept else fold_roots([state.float() for state in batch.states], self.width)


def linear_surprise(sums: PathMoments, rows: int) -> LinearSurprise:
    """Solves the ridge regression of each step, from the sums of `rows` paths."""
    routes, own, with_next = sums.finish()
    weights, variances = [], []
    for (before, after), across in zip(pairwise(own), with_next, strict=True):
        weight = torch.cholesky_solve(across, torch.linalg.cholesky(with_ridge(before, rows)))
        explained = (weight * (2 * across - before @ weight)).sum(0)
        weights.append(weight.T)
        variances.append(_floored(after.diagonal() - explained, after.diagonal()))
    return LinearSurprise(routes.float(), weights, torch.cat(variances))


def _floored(errors: Tensor, variances: Tensor) -> Tensor:
    """Floors the columns' mean squared errors, so that none dominates the sum."""
    mean = errors.mean()
    floored = errors.maximum(torch.maximum(1e-3 * mean, 0.1 * errors.median()))
    # A column that never moved gives no evidence about its scale, so it counts as an average one.
    return floored.where(variances > 0, mean).clamp_min(1e-12)
