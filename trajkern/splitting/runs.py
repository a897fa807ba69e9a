"""Finds runs of alike rows in a stream, such as frames of a video that differ too much to count as duplicates."""

import numpy as np
from torch import Tensor

from trajkern.ops import KnnBank

_CLOSE = 0.5
"""Rows within this share of their class's typical distance are close."""
_NOTABLE_PAIRS, _NOTABLE_NEIGHBOURS = 0.25, 0.15
_NEARBY_ROWS = 3
_NEIGHBOURS = 9
_MARGIN = 4  # standard deviations of a count that is due to chance


def has_runs(sketches: Tensor, classes: np.ndarray, groups: np.ndarray) -> bool:
    """Tells whether rows that follow each other are more alike than their classes and their `groups` explain."""
    if len(sketches) <= _NEIGHBOURS:
        return False
    if (classes != classes[0]).any():
        found, by_chance = _close_successors(sketches, classes, groups)
        notable = _NOTABLE_PAIRS * len(np.unique(groups))
    else:
        # Without labels, long runs are more probably classes in order, so only short ones and drift count.
        found, by_chance = _nearby_neighbours(sketches, groups), 2 * _NEARBY_ROWS
        notable = _NOTABLE_NEIGHBOURS * len(groups)
    return found - by_chance > max(notable, _MARGIN * (2 * by_chance + 2) ** 0.5)


def _close_successors(sketches: Tensor, classes: np.ndarray, groups: np.ndarray) -> tuple[int, int]:
    """Counts the rows that are close to the next one, and those that are close to a random one of their class."""
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    partners, points = np.empty_like(order), sketches.numpy()
    partners[order] = np.roll(order, 1)
    to_partner = np.linalg.norm(points - points[partners], axis=1)
    has_partner = classes[partners] == classes
    squares = np.bincount(classes, has_partner * to_partner.astype(float) ** 2)
    close = _CLOSE * np.sqrt(squares / np.bincount(classes, has_partner).clip(1))[classes]
    has_next = (classes[1:] == classes[:-1]) & (groups[1:] != groups[:-1])
    next_is_close = np.linalg.norm(points[1:] - points[:-1], axis=1) < close[:-1]
    return int((has_next & next_is_close).sum()), int((has_next & (to_partner < close)[:-1]).sum())


def _nearby_neighbours(sketches: Tensor, groups: np.ndarray) -> int:
    """Counts the rows whose nearest neighbour in another group lies only a few rows away in the stream."""
    neighbours, rows = KnnBank(sketches).topk(sketches, _NEIGHBOURS)[1].numpy(), np.arange(len(groups))
    is_other = groups[neighbours] != groups[:, None]
    return int((is_other.any(1) & (abs(neighbours[rows, is_other.argmax(1)] - rows) <= _NEARBY_ROWS)).sum())
