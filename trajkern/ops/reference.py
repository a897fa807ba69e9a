"""The torch twins: what each kernel computes.

They work in float64, which autocast and TF32 leave alone; on Apple GPUs, which lack it, in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from trajkern.ops.streams import reading
from trajkern.ops.whitening import discriminants

_CHUNK_ELEMENTS = 1 << 22
_FLOAT32 = torch.finfo(torch.float32)


def wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_mps else tensor.double()


def _chunks(tensor: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    return tensor.split(max(1, _CHUNK_ELEMENTS // max(1, elements_per_row)))


def knn(rows: Tensor) -> Callable[..., Any]:
    width = rows.shape[1]
    tiles = _chunks(rows, width)
    centre = torch.stack([wide(tile).sum(0) for tile in tiles]).sum(0) / len(rows)
    norms = torch.cat([(wide(tile) - centre).square().sum(1) for tile in tiles])

    def shortlist_for(queries: Tensor, k: int) -> Tensor:
        centred = queries - centre
        sizes = centred.square().sum(1, keepdim=True)
        estimate = torch.cat([centred @ (wide(tile) - centre).T for tile in tiles], 1).mul_(-2).add_(norms).add_(sizes)
        slack = (norms + sizes).mul_(2 * (width + 8) * torch.finfo(norms.dtype).eps)
        # Where the squares overflow, the estimate says nothing.
        limit = (estimate + slack).nan_to_num_(math.inf, math.inf, math.inf).kthvalue(k, keepdim=True).values
        lower = estimate.sub_(slack).nan_to_num_(-math.inf, -math.inf, -math.inf)
        # Distances that round to one float32 are ties, so each of them must be on the list.
        limit = (limit * (1 + _FLOAT32.eps) + _FLOAT32.tiny).where(limit < _FLOAT32.max, math.inf)
        length = max([k, *(lower <= limit).sum(1).tolist()])
        return lower.topk(length, largest=False, sorted=False).indices

    def nearest(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        # The expanded form only shortlists; the distances come from direct differences.
        shortlist = shortlist_for(queries, k).sort().values
        columns = _chunks(shortlist.T, queries.numel())
        exact = torch.cat([(wide(rows[part]) - queries).square().sum(2).T.float() for part in columns], 1)
        distances, order = exact.nan_to_num_(math.inf, math.inf).sort(stable=True)
        return distances[:, :k], shortlist.gather(1, order[:, :k])

    def search(queries: Tensor, k: int, kth_only: bool) -> tuple[Tensor, Tensor]:
        finite = queries.isfinite().all(1, keepdim=True)
        found = (nearest(part, k) for part in _chunks(wide(queries).where(finite, 0), len(rows) // 8))
        first = k - 1 if kth_only else 0
        distances, indices = zip(*((d[:, first:].clone(), i[:, first:].clone()) for d, i in found), strict=True)
        return torch.cat(distances).where(finite, math.nan), torch.cat(indices).where(finite, -1)

    return reading(search, rows, centre, norms)


def mahalanobis(
    means: Tensor, factor: Tensor, background_mean: Tensor | None = None, background_factor: Tensor | None = None
) -> Callable[..., Any]:
    centre, weights, offsets = discriminants(means, factor, background_mean)
    means, factor = wide(means), wide(factor)
    background_factor = None if background_factor is None else wide(background_factor)

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        x = wide(x)
        finite = x.isfinite().all(1)

        def distance(mean: Tensor, whitening: Tensor) -> Tensor:
            return linear(x - mean, whitening).square().sum(1).float().where(finite, math.nan)

        classes = linear(x - centre, weights, offsets).argmin(1).where(finite, 0)
        if with_background and background_factor is not None:
            return distance(means[classes], factor), classes, distance(centre, background_factor)
        return distance(means[classes], factor), classes

    return reading(nearest, means, factor, background_factor, centre, weights, offsets)


def surprise(
    routes: Tensor, depth: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, variance: Tensor
) -> Callable[..., Any]:
    depth, w1, b1, w2, b2, variance = map(wide, (depth, w1, b1, w2, b2, variance))

    def terms(states: Tensor, classes: Tensor) -> Tensor:
        residuals = wide(states) - routes[classes]
        predicted = linear(gelu(linear(residuals[:, :-1] + depth, w1, b1)), w2, b2)
        return ((residuals[:, 1:] - predicted).square() / variance).sum(2).float()

    def run(states: Tensor, classes: Tensor) -> Tensor:
        known = (classes >= 0) & (classes < len(routes))
        if states.is_cpu and not known.all():
            row = int(known.logical_not().nonzero()[0])
            raise ValueError(f"class {int(classes[row])} in row {row} is out of range for {len(routes)} routes")
        size = routes[0].numel()
        parts = map(terms, _chunks(states, size), _chunks(classes.where(known, 0), size))
        return torch.cat(list(parts)).where(known[:, None], math.nan)

    return reading(run, routes, depth, w1, b1, w2, b2, variance)
