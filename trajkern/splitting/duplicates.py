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
MOST_ROWS = 0.5
"""This share of the rows within the likely radius is far more than chance explains."""

_SKETCH_WIDTH = 64
_NARROWED_COLUMNS = 512
_MOST_FIELDS = 5
_LARGEST_GROUP_SHARE = 1 / 40
"""Alike rows that make up more of the data than this are a cluster, in which new inputs will fall too."""
_SMALLEST_RANK = 8
_DENSITY_ROWS = 1000
"""This many rows show the density well enough, in a fraction of the time."""
_SURE_RATIO, _SURE_CHANCE = 0.35, 0.005
_LIKELY_RATIO, _LIKELY_CHANCE = 0.5, 0.2
"""Each radius has a largest ratio, and a chance that an independent row lies within it."""
_ROUNDING_RATIO = 1e-4
_MAX_WIDENING = 1.5
_LINKS = 8


class Sketcher:
    """A sketcher maps activations to at most 64 numbers a row, with about the same distances between the rows.

    The features and up to four evenly spaced states count equally. `first` gives their centres and scales.
    """

    def __init__(self, first: Activations) -> None:
        parts = _narrowed_fields(first)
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
        steps = zip(_narrowed_fields(rows), self._centres, self._scales, self._projections, strict=True)
        terms = [(part - centre).div_(scale).nan_to_num_() @ matrix for part, centre, scale, matrix in steps]
        return torch.stack(terms).sum(0).clamp(-1e15, 1e15).float()  # so that squares are finite


def _narrowed_fields(rows: Activations) -> list[Tensor]:
    """Returns the compared fields in float64 on the CPU, with wide ones hashed to fewer columns in one cheap pass."""
    fields = compared_fields(rows)
    fields = fields[:: math.ceil(len(fields) / _MOST_FIELDS)]
    width = max(_SKETCH_WIDTH, _NARROWED_COLUMNS // len(fields))
    return [(field if field.shape[1] <= width else _hashed(field, width)).cpu().double() for field in fields]


def _hashed(field: Tensor, width: int) -> Tensor:
    """Adds up the columns that are equal modulo `width`, with weights that differ so that sparse rows stay apart."""
    total = field.new_zeros(len(field), width, dtype=torch.promote_types(field.dtype, torch.float32))
    draws = np.random.default_rng(0).uniform(-1, 1, field.shape[1])
    weights = torch.from_numpy(draws + np.sign(draws)).to(total)
    for columns, their_weights in zip(field.split(width, 1), weights.split(width), strict=True):
        total[:, : len(their_weights)].addcmul_(columns, their_weights)
    return total


def compared_fields(rows: Activations) -> list[Tensor]:
    """Returns the features and the states, or what the rows have instead."""
    main = [part for part in (rows.features, *(rows.states or ())) if part is not None]
    others = [part for parts in rows.readings.values() for part in parts] if rows.logits is None else [rows.logits]
    return main or others


class Radii(NamedTuple):
    """These hold, for each query, the distance below which a row is its duplicate."""

    likely: Tensor
    """This one shows duplicates if most rows have one, and is the least that groups the rows once they are shown."""
    sure: Tensor
    """This one shows even a few duplicates."""
    exact: Tensor
    """Below this, the two differ only by rounding. It is 0 for a value so frequent that it counts as a cluster."""


def duplicate_radii(bank: KnnBank, classes: Tensor, queries: Tensor, query_classes: Tensor, rows: int) -> Radii:
    """Returns the radii of the queries, judged by `bank`, a sample of a stream of `rows` sketches.

    A radius is a fraction of the distance to a neighbour that is too far down the list to be a duplicate. In d
    dimensions, the chance of a row within a fraction r of the k-th neighbour's distance is about k·r^d, so the
    fraction shrinks where the data has few dimensions. A class is never taken for a group, however tight it is.
    """
    diameters = _class_diameters(bank.rows, classes, query_classes)
    if len(bank) > _DENSITY_ROWS:
        bank = KnnBank(bank.rows[np.random.default_rng(0).permutation(len(bank))[:_DENSITY_ROWS]])
    rank = max(1, min(max(_SMALLEST_RANK, round(_LARGEST_GROUP_SHARE * len(bank))) + 1, len(bank) // 2))
    reach, outer = bank.topk(queries, min(2 * rank, len(bank)))[0][:, [rank - 1, -1]].sqrt().unbind(1)
    # This is 1 / d. A growth beyond that of a line only means a gap between clusters.
    growth = (outer / reach).log2().clamp_max(1)
    typical = growth.nanmedian().nan_to_num(1)
    neighbours = rank * rows / len(bank)
    likely = ((_LIKELY_CHANCE / neighbours) ** typical).clamp_max(_LIKELY_RATIO)
    sure = ((_SURE_CHANCE / neighbours) ** growth.fmax(typical)).clamp_max(_SURE_RATIO)
    exact = sure.clamp_max(_ROUNDING_RATIO) * reach
    scale = reach.minimum(diameters)
    return Radii((likely * scale).maximum(exact), (sure * scale).maximum(exact), exact)


def _class_diameters(sketches: Tensor, classes: Tensor, asked: Tensor) -> Tensor:
    """Returns the root mean square distance within each class asked for, or their median if it has too few rows."""
    sizes = torch.bincount(classes, minlength=int(asked.max()) + 1)
    values = sketches.double()
    means = values.new_zeros(len(sizes), values.shape[1]).index_add(0, classes, values) / sizes[:, None]
    squares = values.new_zeros(len(sizes)).index_add(0, classes, (values - means[classes]).square().sum(1))
    diameters, known = (2 * squares / (sizes - 1)).sqrt().float(), sizes > 1
    return diameters.where(known, diameters[known].median() if known.any() else math.inf)[asked]


def search_limit(radii: np.ndarray) -> float:
    """Returns an `at_most` for a search within these radii. Its margin keeps rounding from bringing it inside one."""
    widest = float(np.nan_to_num(radii, nan=math.inf).max())
    return 1.001 * widest**2 + torch.finfo(torch.float32).tiny


def nearest_distances(rows: Tensor, queries: Tensor, at_most: float | None = None) -> Tensor:
    """Returns each query's distance to the nearest of `rows`. `at_most` is a limit on its square."""
    return KnnBank(rows).kth_distance(queries, 1, at_most=at_most).sqrt()


class Groups(NamedTuple):
    """These hold the first row of each row's group, where a row without duplicates is its own.

    `first` is the grouping to split by, within `radius`. The next three are those within each of `radii`.
    """

    first: np.ndarray
    radius: Tensor
    likely: np.ndarray
    sure: np.ndarray
    exact: np.ndarray
    radii: Radii


def find_groups(sketches: Tensor, classes: Tensor, rows: int) -> Groups:
    """Joins duplicates, and their duplicates in turn, into groups. The sketches are a sample of `rows` rows."""
    bank = KnnBank(sketches)
    radii = duplicate_radii(bank, classes, sketches, classes, rows)
    limit = search_limit(torch.maximum(_MAX_WIDENING * radii.likely, radii.sure).numpy())
    squares, neighbours = bank.topk(sketches, min(_LINKS + 1, len(bank)), at_most=limit)
    distances, numbers = squares.sqrt(), torch.arange(len(bank), device="cpu")[:, None]

    def first_within(radius: Tensor) -> np.ndarray:
        # Both rows must agree, or else a row between two clusters would join one of them.
        linked = distances < radius[:, None].minimum(radius[neighbours])
        return first_connected(len(bank), numbers.expand_as(linked)[linked].numpy(), neighbours[linked].numpy())

    # Where the duplicates that were found lie near the edge of the radius, more lie just beyond it.
    used = distances[:, -1 if len(bank) == 1 else 1] / radii.likely
    found = used[used < 1]
    widening = float(2 * found.median()) if len(found) > 2 * _LIKELY_CHANCE * len(used) else 1
    radius = radii.likely * min(max(widening, 1), _MAX_WIDENING)
    likely, sure, exact = map(first_within, radii)
    return Groups(first_within(radius), radius, likely, sure, exact, radii)


def first_connected(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the lowest node of each node's connected component."""
    first = np.arange(count)
    while (first[starts] != first[ends]).any():
        np.minimum.at(first, starts, first[ends])
        np.minimum.at(first, ends, first[starts])
        first = first[first]
    return first
