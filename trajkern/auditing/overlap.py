"""Finds the rows of one set that have a duplicate in another."""

import torch
from torch import Tensor

from trajkern.auditing.graph import Graph
from trajkern.auditing.points import Points
from trajkern.auditing.radius import duplicate_radius, rounding_radius

_FEWEST_TO_JUDGE = 12
_ROWS_AT_ONCE = 1 << 15


def find_overlap(points: Points, rows: Tensor, graph: Graph, other: Points, other_rows: Tensor) -> Tensor:
    """Returns, for each of the `rows` of `graph`, its nearest duplicate among `other_rows`, or −1.

    The radius is the denser set's, within which the other's independent rows do not fall either.
    """
    distinct = other.first_equal(other_rows).unique()
    bank = other.bank(distinct)
    sets = ((graph.radius, len(graph.leaders)), (duplicate_radius(other, distinct, bank), len(distinct)))
    radii = [radius.distance for radius, count in sets if count >= _FEWEST_TO_JUDGE]
    limit = min(radii, default=rounding_radius(points)) ** 2
    found = torch.cat([bank.topk(points[part], 1, at_most=limit)[1][:, 0].cpu() for part in rows.split(_ROWS_AT_ONCE)])
    return distinct[found].where(found >= 0, -1)
