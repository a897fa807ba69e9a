"""Decides how close two rows must be to count as duplicates, in a way that the duplicates themselves do not upset."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.auditing.points import Points, sample_of
from trajkern.ops import KnnBank

_RATIO = 0.38
"""A duplicate lies within this fraction of the usual distance to a row's nearest different one."""
_CHANCE = 1e-4
"""With few dimensions the fraction shrinks, until independent rows are this unlikely to lie within it."""
_GAP, _GROUP_SHARE, _SMALL_GROUP = 0.45, 1 / 40, 10
"""Neighbours that are this much closer than all the rest may be duplicates, if they are few enough."""
_WIDE_GAP, _WIDE_GAP_SHARE = 0.05, 0.75
"""More of them are a cluster, unless the gap is this wide. Beyond this share they are the data, and the rest strays."""
_ROUNDING = 1e-5
_QUERIES, _RANKS, _SAMPLE_ROWS = 256, 512, 2048
_GROWTH_RANKS = (2, 8)
_SMALL_CLASS = 8


class Radius(NamedTuple):
    """`distance` is the radius. The data has about `dimensions` degrees of freedom around a row."""

    distance: float
    dimensions: float

    @property
    def ratio(self) -> float:
        """Returns the fraction of a usual distance that the radius amounts to."""
        return min(_RATIO, _CHANCE ** (1 / self.dimensions))


def duplicate_radius(points: Points, rows: Tensor, bank: KnnBank) -> Radius:
    """Returns the radius for the distinct `rows`, whose points `bank` holds."""
    if len(rows) < 3:
        return Radius(rounding_radius(points), 1.0)
    asked = rows[sample_of(len(rows), _QUERIES)]
    queries = points[asked]
    nearest = _sorted_distances(bank, queries, _RANKS)
    usual, size = _beyond_gap(nearest, _GAP, max(_SMALL_GROUP, _GROUP_SHARE * len(rows)))
    least = Radius(rounding_radius(points), _dimensions(points, rows, asked, int(size.median())))
    radii = least.ratio * usual
    if points.are_wide:  # a group that is too large for those lists shows in a sample
        sample = torch.cat([asked, rows[sample_of(len(rows), _SAMPLE_ROWS, seed=1)]]).unique()
        distances = _sorted_distances(KnnBank(points[sample]), queries, len(sample))
        for gap, share, fraction in ((_GAP, _GROUP_SHARE, least.ratio), (_WIDE_GAP, _WIDE_GAP_SHARE, 2 * _WIDE_GAP)):
            beyond, size = _beyond_gap(distances, gap, share * len(sample))
            radii = radii.maximum(fraction * beyond * (size > 1))
    return least._replace(distance=max(float(radii.median()), least.distance))


def rounding_radius(points: Points) -> float:
    """Returns the distance that rounding, as in another batch size, may put between two copies' directions."""
    return _ROUNDING if points.are_directions and points.are_wide else 0.0


def class_radii(points: Points, rows: Tensor, classes: Tensor) -> Tensor:
    """Returns an upper limit on each row's radius, so that no class is taken for a group, however tight it is."""
    shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    order = shuffled[classes[shuffled].argsort(stable=True)]
    pairs = (classes[order[1:]] == classes[order[:-1]]).nonzero()[:, 0]
    if len(pairs) < _SMALL_CLASS:
        return torch.full_like(rows, math.inf, dtype=torch.float32)
    distances, owners = points.distances(rows[order[pairs]], rows[order[pairs + 1]]), classes[order[pairs]]
    counts = owners.bincount(minlength=int(classes.max()) + 1)
    by_distance = distances.argsort()
    ranked = distances[by_distance[owners[by_distance].argsort(stable=True)]]
    medians = ranked[(counts.cumsum(0) - (counts + 1) // 2).clamp_max(len(ranked) - 1)]
    return (_RATIO * medians.where(counts >= _SMALL_CLASS, distances.median())[classes]).clamp_min(
        rounding_radius(points)
    )


def _sorted_distances(bank: KnnBank, queries: Tensor, ranks: int) -> Tensor:
    """Returns the distances from rows of the bank to their nearest other ones."""
    return bank.topk(queries, min(ranks + 1, len(bank)))[0][:, 1:].sqrt().cpu()


def _beyond_gap(distances: Tensor, gap: float, largest: float) -> tuple[Tensor, Tensor]:
    """Returns each row's distance just after the last gap in its list, and how many rows lie before that, with it."""
    sizes = torch.arange(1, distances.shape[1] + 1, device="cpu")
    after_gap = distances.roll(1, 1) < gap * distances
    size = sizes.where(after_gap & (sizes <= largest), 1).amax(1)
    return distances.gather(1, size[:, None] - 1)[:, 0], size


def _dimensions(points: Points, rows: Tensor, asked: Tensor, group_size: int) -> float:
    """Estimates the data's dimensions from how fast the distance grows with a neighbour's rank.

    It looks at a sample that has about one row of each group.
    """
    columns, (low, high) = points.vectors.shape[1], _GROWTH_RANKS
    sample = rows[sample_of(len(rows), min(len(rows) // group_size, 4 * _SAMPLE_ROWS), seed=2)]
    if len(sample) <= 2 * high:
        return columns
    distances = _sorted_distances(KnnBank(points[sample]), points[asked], high)
    growth = (distances[:, high - 1] / distances[:, low - 1]).log() / math.log(high / low)
    return 1 / float(growth.nan_to_num().median().clamp(1 / columns, 1))
