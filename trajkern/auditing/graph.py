"""Joins duplicates into groups, and finds each group's nearest other groups."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.auditing.points import Points
from trajkern.auditing.radius import Radius, class_radii, duplicate_radius
from trajkern.splitting.duplicates import first_connected

_SPARE = 4
"""A list has this many more neighbours, so that a few duplicates in it do not call for another search."""
_CROWDED_RATIO = 0.02
"""Within this fraction of the radius, narrow rows are duplicates however many others are as close."""
_ROWS_AT_ONCE = 1 << 15


class Graph(NamedTuple):
    """A group is stood for by its first row, and a row without duplicates is a group too. Everything is on the CPU.

    Attributes:
        leaders: The first row of each group, ascending.
        groups: The group of each of the rows that were given.
        distances: The (groups, k) distances to the nearest other groups, ascending.
        neighbours: Those groups.
        radius: The radius within which rows were joined.
    """

    leaders: Tensor
    groups: Tensor
    distances: Tensor
    neighbours: Tensor
    radius: Radius


def build_graph(points: Points, rows: Tensor, classes: Tensor | None, k: int) -> Graph:
    """Builds the graph of the ascending `rows`. `classes` has an entry for every vector."""
    distinct, places = points.first_equal(rows).unique(return_inverse=True)
    bank = points.bank(distinct)
    radius = duplicate_radius(points, distinct, bank)
    first = asked = own = torch.arange(len(distinct), device="cpu")
    if len(distinct) == 1:
        return Graph(distinct, places, torch.empty(1, 0, device="cpu"), own.new_empty(1, 0), radius)
    distances, neighbours = (part.cpu() for part in bank.neighbours(min(k + _SPARE, len(bank) - 1)))
    distances.sqrt_()
    radii = torch.full_like(distances[:, 0], radius.distance)
    if not points.are_wide:  # their density varies too much for one radius
        radii = (radius.ratio * distances[:, -1]).clamp(_CROWDED_RATIO * radius.distance, radius.distance)
    if classes is not None:
        radii = radii.minimum(class_radii(points, distinct, classes[distinct]))

    # A group can fill its rows' lists. Its first row is then searched again, among the first rows of the others.
    while True:
        was_leader, first = first == own, _joined(first, asked, distances, neighbours, radii)
        is_leader = first == own
        width = min(k, int(is_leader.sum()) - 1)
        is_usable = is_leader[neighbours] & (distances < torch.inf)
        asked = (is_leader & (is_usable.sum(1) < width)).nonzero()[:, 0]
        if not len(asked):
            break
        bank.remove(own[was_leader & ~is_leader])
        count = min(distances.shape[1], len(bank) - 1)
        distances[asked] = torch.inf
        for part in asked.split(_ROWS_AT_ONCE):
            # No other first row has the same point, so each finds itself first.
            squares, found = bank.topk(points[distinct[part]], count + 1)
            distances[part, :count], neighbours[part, :count] = squares[:, 1:].sqrt().cpu(), found[:, 1:].cpu()

    del bank
    numbers = is_leader.cumsum(0) - 1
    is_kept = is_usable & (is_usable.cumsum(1, dtype=torch.int16) <= width) & is_leader[:, None]
    distances, neighbours = (part[is_kept].view(int(is_leader.sum()), width) for part in (distances, neighbours))
    return Graph(distinct[is_leader], numbers[first[places]], distances, numbers[neighbours], radius)


def _joined(first: Tensor, asked: Tensor, distances: Tensor, neighbours: Tensor, radii: Tensor) -> Tensor:
    """Adds the links in the lists of the `asked` rows to the groups in `first`. Both ends' radii must allow a link."""
    asked = asked[distances[asked, 0] <= radii[asked]]
    is_linked = distances[asked] <= radii[asked, None].minimum(radii[neighbours[asked]])
    starts, ends = asked[:, None].expand_as(is_linked)[is_linked], neighbours[asked][is_linked]
    return torch.from_numpy(first_connected(len(first), first[starts].numpy(), first[ends].numpy()))[first]
