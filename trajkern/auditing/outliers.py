"""Scores each group by how far it is from the others, and places the threshold."""

import math

import torch
from torch import Tensor

from trajkern.auditing.graph import Graph

THRESHOLD = -2.6
"""A score below this marks an outlier. For wide vectors it counts interquartile ranges from the median."""

_NEAR_SHARE, _FAR_SHARE = 1 / 32, 1 / 8
"""A row is judged by these shares of the others, as far as its list goes."""
_FEWEST_NEAR, _FEWEST_FAR = 10, 3
_FAR_WEIGHT = 0.75
"""Only the far neighbours show a tight cluster of strays, but they also count against a small class, so less."""
_COMPANY, _COMPANY_WEIGHT = 5, 0.3
"""Strays of one kind are each other's nearest rows, so those rows' own distances count too."""
_LENGTH_WEIGHT = 0.5
_RARE_SHARE, _MOST_ALLOWANCE = 0.25, 1.5
_LEAST_SPREAD = 0.02
"""Distances or lengths that agree more closely than this, as on a grid or at unit length, single out no row."""
_FEW_DIMENSIONS, _SPARSENESS = 5, 50
"""In few dimensions ordinary distances have a long tail, so an outlier's surroundings must be this much emptier."""


def outlier_scores(graph: Graph, classes: Tensor | None, log_lengths: Tensor | None, is_wide: bool) -> Tensor:
    """Returns a score for each group, which is higher for an ordinary one. The tensors have an entry for each group."""
    count, width = graph.distances.shape
    far_rank = min(width, max(_FEWEST_FAR, int(_FAR_SHARE * count)))
    far = _reach(graph, classes, far_rank, graph.distances)
    lengths = 0 * far if log_lengths is None else _standardised(log_lengths.double(), 2 * _LEAST_SPREAD).abs()
    if is_wide and graph.radius.dimensions >= _FEW_DIMENSIONS:
        means = graph.distances.cumsum(1).div_(torch.arange(1, width + 1, device="cpu"))
        near = _reach(graph, classes, min(far_rank, max(_FEWEST_NEAR, int(_NEAR_SHARE * count))), means)
        own = _standardised(near**3, 2 * _LEAST_SPREAD)
        company = own[graph.neighbours[:, :_COMPANY]].clamp_max(-2 * THRESHOLD).mean(1)
        total = _standardised(own + _COMPANY_WEIGHT * _standardised(company, 0.5) + _LENGTH_WEIGHT * lengths, 1.0)
        apart = _FAR_WEIGHT * _standardised(far**2, 2 * _LEAST_SPREAD)
        total = total.maximum(apart)
    else:
        limit = _quartiles(far)[2] * _SPARSENESS ** (1 / graph.radius.dimensions)
        total = -THRESHOLD * far.log() / math.log(limit) + (lengths + 2 * THRESHOLD).relu()
    return -total.clamp_max(1e30).float()


def _reach(graph: Graph, classes: Tensor | None, rank: int, distances: Tensor) -> Tensor:
    """Returns each group's entry of `distances` at a rank, relative to the median.

    It allows for small classes, which are rare without being out of place.
    """
    if classes is None:
        return _relative(distances[:, rank - 1])
    sizes, nearest = classes.bincount(), classes[graph.neighbours[:, 0]]
    mates = sizes[nearest] - 1
    reach = _relative(distances.gather(1, mates.clamp_max(rank).where(mates > 0, rank)[:, None] - 1)[:, 0])
    # Fewer rows lie farther apart, so those of a rare class are measured against each other.
    is_rare = (nearest == classes) & (mates < rank) & (mates < _RARE_SHARE * sizes[classes].median())
    counts = classes.bincount(is_rare.double())
    usual = (classes.bincount(reach * is_rare) / counts.clamp_min(1)).clamp(1, _MOST_ALLOWANCE)
    return reach / usual[classes].where(is_rare, 1)


def _relative(distances: Tensor) -> Tensor:
    positive = distances.double().clamp_min(1e-30)
    return positive / positive.median()


def _standardised(values: Tensor, least_spread: float) -> Tensor:
    low, median, high = _quartiles(values)
    return (values - median) / max(high - low, least_spread)


def _quartiles(values: Tensor) -> list[float]:
    return [float(values.kthvalue(1 + (len(values) - 1) * n // 4).values) for n in (1, 2, 3)]
