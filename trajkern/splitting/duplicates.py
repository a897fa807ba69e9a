"""Finds exact and near duplicates: rows that are far closer to each other than the density around them explains."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.ops import KnnBank

NOTABLE_SHARE = 0.02
"""A smaller share of duplicates is ignored. It can raise a false-alarm rate of 5% to no more than 5.1%."""

_SKETCH_WIDTH = 64
_LARGEST_GROUP_SHARE = 1 / 40
"""Alike rows that make up more of the data than this are a cluster, in which new inputs will fall too."""
_SMALLEST_RANK = 8
_MAX_RATIO = 0.35
_CHANCE = 1e-4
"""An independent row lies this often within the radius of another, by chance."""
_ROUNDING_RATIO = 1e-4
_LINKS = 8
_DIMENSION_ROWS = 256


class Sketcher:
    """A sketcher maps activations to at most 64 numbers a row, with about the same distances between the rows.

    The features and each state count equally. `first` gives their centres and scales.
    """

    def __init__(self, first: Activations) -> None:
        parts = [part.double().cpu() for part in _compared(first)]
        self._centres = [part.mean(0) for part in parts]
        self._scales = [float(part.var(0, correction=0).sum().sqrt()) or 1.0 for part in parts]
        widths = [part.shape[1] for part in parts]
        if sum(widths) <= _SKETCH_WIDTH:
            projection = np.eye(sum(widths))
        else:
            projection = np.random.default_rng(0).standard_normal((sum(widths), _SKETCH_WIDTH))
        self._projections = torch.from_numpy(projection).split(widths)

    def __call__(self, rows: Activations) -> Tensor:
        """Returns the sketches on the CPU. The sums are in float64, so that equal rows get equal sketches."""
        steps = zip(_compared(rows), self._centres, self._scales, self._projections, strict=True)
        terms = [
            ((part.cpu().double() - centre) / scale).nan_to_num() @ matrix for part, centre, scale, matrix in steps
        ]
        return torch.stack(terms).sum(0).clamp(-1e15, 1e15).float()  # so that squares are finite


def _compared(rows: Activations) -> list[Tensor]:
    main = [part for part in (rows.features, *(rows.states or ())) if part is not None]
    others = [part for parts in rows.readings.values() for part in parts] if rows.logits is None else [rows.logits]
    return main or others


class Radii(NamedTuple):
    """These hold, for each query, the distance below which a row is its duplicate."""

    near: Tensor
    exact: Tensor
    """Below this, the two differ only by rounding. It is 0 for a value so frequent that it counts as a cluster."""


def duplicate_radii(bank: KnnBank, classes: Tensor, queries: Tensor, query_classes: Tensor, rows: int) -> Radii:
    """Returns the radii of the queries, judged by `bank`, a sample of a stream of `rows` sketches.

    A radius is a fraction of the distance to a neighbour that is too far down the list to be a duplicate. In d
    dimensions, the chance of a row within a fraction r of the k-th neighbour's distance is about k·r^d, so the
    fraction shrinks where the data has few dimensions. A class is never taken for a group, however tight it is.
    """
    rank = max(1, min(max(_SMALLEST_RANK, round(_LARGEST_GROUP_SHARE * len(bank))) + 1, len(bank) // 2))
    reach = bank.kth_distance(queries, rank).sqrt()
    ratio = min(_MAX_RATIO, (_CHANCE * len(bank) / (rank * rows)) ** _inverse_dimension(bank, rank))
    exact = min(ratio, _ROUNDING_RATIO) * reach
    near = ratio * reach.minimum(_class_diameters(bank.rows, classes, query_classes))
    return Radii(near.maximum(exact), exact)


def _inverse_dimension(bank: KnnBank, rank: int) -> float:
    """Returns 1 / d, from how the distance grows between the neighbours at `rank` and at twice that."""
    queries = bank.rows[:: math.ceil(len(bank) / _DIMENSION_ROWS)]
    inner, outer = (bank.kth_distance(queries, min(k, len(bank))) for k in (rank, 2 * rank))
    growth = (outer / inner)[inner > 0].log2() / 2
    # The upper limit is that of a line. A steeper growth only means a gap between clusters.
    return min(1.0, float(growth.median())) if len(growth) else 1.0


def _class_diameters(sketches: Tensor, classes: Tensor, asked: Tensor) -> Tensor:
    """Returns the root mean square distance within each class asked for, or their median if it has too few rows."""
    sizes = torch.bincount(classes, minlength=int(asked.max()) + 1)
    values = sketches.double()
    means = values.new_zeros(len(sizes), values.shape[1]).index_add(0, classes, values) / sizes[:, None]
    squares = values.new_zeros(len(sizes)).index_add(0, classes, (values - means[classes]).square().sum(1))
    diameters, known = (2 * squares / (sizes - 1)).sqrt().float(), sizes > 1
    return diameters.where(known, diameters[known].median() if known.any() else math.inf)[asked]


def nearest_distances(rows: Tensor, queries: Tensor) -> Tensor:
    """Returns each query's distance to the nearest of `rows`."""
    return KnnBank(rows).kth_distance(queries, 1).sqrt()


class Groups(NamedTuple):
    """These hold, for each row, what `find_groups` found."""

    first: np.ndarray
    """This is the first row of the row's group, or the row itself if it has no duplicate."""
    is_copy: np.ndarray
    """This says whether an earlier row equals this one, but for rounding."""
    radii: Radii


def find_groups(sketches: Tensor, classes: Tensor, rows: int) -> Groups:
    """Joins duplicates, and their duplicates in turn, into groups. The sketches are a sample of `rows` rows."""
    bank = KnnBank(sketches)
    radii = duplicate_radii(bank, classes, sketches, classes, rows)
    squares, neighbours = bank.topk(sketches, min(_LINKS + 1, len(bank)))
    distances, numbers = squares.sqrt(), torch.arange(len(bank), device="cpu")[:, None]
    # Both rows must agree, or else a row between two clusters would join one of them.
    linked = distances < radii.near[:, None].minimum(radii.near[neighbours])
    is_copy = ((distances < radii.exact[:, None]) & (neighbours < numbers)).any(1)
    starts, ends = numbers.expand_as(linked)[linked].numpy(), neighbours[linked].numpy()
    return Groups(_first_connected(len(bank), starts, ends), is_copy.numpy(), radii)


def _first_connected(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the lowest node of each node's connected component."""
    first = np.arange(count)
    while (first[starts] != first[ends]).any():
        np.minimum.at(first, starts, first[ends])
        np.minimum.at(first, ends, first[starts])
        first = first[first]
    return first
