"""Finds the labels that the other rows, or a row's own duplicates, speak against."""

import torch
from torch import Tensor

from trajkern.auditing.evidence import NOISE, SMALLEST_CLASS, Evidence
from trajkern.auditing.graph import Graph
from trajkern.auditing.points import Points
from trajkern.core.cautions import caution
from trajkern.core.errors import UnsuitableDataWarning

_DOUBT = 0.8
"""A label is reported if its probability of being right is below this, and another class is likelier."""
_PLAUSIBLE = 0.2
"""That class must have this probability, so that features which say little condemn no label."""
_MAJORITY = 0.5
"""A label with this share of the votes stands, since a linear classifier misses a class's small, separate cluster."""
_MANY_DISAGREE, _WEAK_DOUBT = 0.2, 0.93
"""Where this share disagrees, the features are weak and most wrong labels stay above `_DOUBT`, so the limit rises."""


def group_classes(graph: Graph, classes: Tensor) -> Tensor:
    """Returns the most frequent class in each group, from the `classes` of the graph's rows."""
    groups, candidates, counts, _ = _tally(graph, classes)
    return _best(groups, counts.double(), candidates)


def judge_labels(
    points: Points, graph: Graph, classes: Tensor, voters: Tensor, is_judged: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns, for each of the graph's rows, the class to give it and the probability that its label is right.

    `voters` has each group's class, and `is_judged` marks the groups whose neighbours are near enough to tell.
    """
    if not graph.neighbours.shape[1]:
        return voters[graph.groups], torch.ones_like(classes, dtype=torch.float32)
    groups, candidates, counts, entries = _tally(graph, classes)
    evidence = Evidence(points, graph, voters, int(classes.max()) + 1, is_judged)
    parts = zip(groups.split(evidence.step), candidates.split(evidence.step), strict=True)
    own, votes, best, rival = map(torch.cat, zip(*(_support(evidence, *part) for part in parts), strict=True))
    by_chance = NOISE * evidence.shares[candidates]
    right = (own * (1 - NOISE + by_chance) / (own * (1 - NOISE) + by_chance)).clamp_max(1).float()
    disagrees = (rival != candidates) & (evidence.sizes[candidates] >= SMALLEST_CLASS) & is_judged[groups]
    share = float(disagrees[entries].float().mean())
    is_weak = share > _MANY_DISAGREE
    is_wrong = disagrees & (right < (_WEAK_DOUBT if is_weak else _DOUBT)) & (best >= _PLAUSIBLE) & (votes < _MAJORITY)
    if is_weak:
        caution(
            f"{share:.0%} of the labels disagree with the other rows. Unless that many are wrong, these features do "
            "not tell the classes apart. Slighter doubts are then reported too, so most reports may be "
            "false: start from the lowest label_score, or try a stronger model",
            UnsuitableDataWarning,
        )
    # Duplicates cannot be of two classes. Of their labels, the most frequent stands, and then the likeliest.
    standing = _best(groups, counts * ~is_wrong + own.double() / 2, candidates)[groups]
    is_overruled = is_wrong[candidates == standing][groups]
    return rival.where(is_overruled, standing)[entries], right[entries]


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


def _support(evidence: Evidence, groups: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each candidate's probability and share of the votes, and the greatest probability and its class."""
    probabilities, asked = evidence.probabilities(groups), candidates[:, None]
    best, rival = probabilities.max(1)
    return probabilities.gather(1, asked)[:, 0], evidence.votes(groups).gather(1, asked)[:, 0], best, rival
