"""Finds the labels that a row's neighbours, or its own duplicates, speak against."""

import torch
from torch import Tensor

from trajkern.auditing.graph import Graph
from trajkern.core.cautions import caution
from trajkern.core.errors import UnsuitableDataWarning

_RANK_OFFSET = 4
"""The neighbour of rank r, from 0, has a vote of 1 / (r + this)."""
_DOUBT = 0.2
"""A label is likely wrong if its support is less than this fraction of the best class's."""
_PRIOR = 0.02
"""Each class gets this much support for nothing, so that a few scattered votes condemn no label."""
_MANY_DOUBTED, _MAJORITY = 0.2, 0.5
"""Where this share of the labels is doubted, the features are weak, and only a majority overrules a label."""
SMALLEST_CLASS = 3
_VOTES_AT_ONCE = 1 << 22


def group_classes(graph: Graph, classes: Tensor) -> Tensor:
    """Returns the most frequent class in each group, from the `classes` of the graph's rows."""
    groups, candidates, counts, _ = _tally(graph, classes)
    return _best(groups, counts.double(), candidates)


def judge_labels(graph: Graph, classes: Tensor, voters: Tensor, is_judged: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each of the graph's rows, the class to give it and its label's support relative to the best.

    `voters` has each group's class, and `is_judged` marks the groups whose neighbours are near enough to tell.
    """
    groups, candidates, counts, entries = _tally(graph, classes)
    sizes = voters.bincount(minlength=int(classes.max()) + 1)
    if not graph.neighbours.shape[1]:
        return voters[graph.groups], torch.ones_like(classes, dtype=torch.float32)
    own, best, rival = _support(graph, voters, sizes, groups, candidates)
    relative = (own + _PRIOR) / (best.maximum(own) + _PRIOR)
    is_wrong = (relative < _DOUBT) & (sizes[candidates] >= SMALLEST_CLASS) & is_judged[groups]
    if (share := float(is_wrong[entries].float().mean())) > _MANY_DOUBTED:
        is_wrong &= best > _MAJORITY
        caution(
            f"{share:.0%} of the labels disagree with their neighbours, so these features probably do not tell the "
            "classes apart. Only labels that a majority speaks against are reported, and even those may be right: "
            "try a stronger model",
            UnsuitableDataWarning,
        )
    # Duplicates cannot be of two classes. Of their labels, the most frequent stands, and then the best supported.
    standing = _best(groups, counts * ~is_wrong + relative.double() / 2, candidates)[groups]
    is_overruled = is_wrong[candidates == standing][groups]
    return rival.where(is_overruled, standing)[entries], relative[entries]


def _tally(graph: Graph, classes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each pair of a group and a class that occurs, its number of rows, and each row's pair."""
    base = int(classes.max()) + 1
    pairs, entries, counts = (graph.groups * base + classes).unique(return_inverse=True, return_counts=True)
    return pairs // base, pairs % base, counts, entries


def _best(groups: Tensor, merits: Tensor, candidates: Tensor) -> Tensor:
    """Returns the candidate of the greatest merit in each of the ascending groups."""
    order = merits.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    counts = groups.bincount()
    return candidates[order[counts.cumsum(0) - counts]]


def _support(
    graph: Graph, voters: Tensor, sizes: Tensor, groups: Tensor, candidates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each candidate's support among its group's neighbours, the greatest of any class, and that class.

    A class's support is its share of the votes that it could have, so that a small one is not outvoted for its size.
    """
    k = graph.neighbours.shape[1]
    weights = 1 / (torch.arange(k, device="cpu") + _RANK_OFFSET)
    possible = weights.cumsum(0)
    results = []
    step = max(1, _VOTES_AT_ONCE // k**2)
    for part, asked in zip(groups.split(step), candidates.split(step), strict=True):
        votes = voters[graph.neighbours[part]]
        choices = torch.column_stack([asked, votes])
        others = sizes[choices] - (choices == voters[part, None]).long()
        # A class of one or two rows, such as a misspelt label, must not win by being near.
        fewest = torch.tensor([1] + k * [SMALLEST_CLASS], device="cpu").clamp_max(k)
        shares = ((choices[:, :, None] == votes[:, None]) * weights).sum(2)
        shares /= possible[others.clamp_max(k).maximum(fewest) - 1]
        best, place = shares[:, 1:].max(1)
        results.append((shares[:, 0], best, votes.gather(1, place[:, None])[:, 0]))
    own, best, rival = map(torch.cat, zip(*results, strict=True))
    return own, best, rival
