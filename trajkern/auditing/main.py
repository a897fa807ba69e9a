"""Defines `audit`, which reads a data set, builds its graph of neighbours and judges each row by it."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor

from trajkern.auditing.evidence import SMALLEST_CLASS
from trajkern.auditing.graph import Graph, build_graph
from trajkern.auditing.labels import group_classes, judge_labels
from trajkern.auditing.outliers import THRESHOLD, outlier_scores
from trajkern.auditing.overlap import find_overlap
from trajkern.auditing.points import Points, sample_of
from trajkern.auditing.result import Audit
from trajkern.core.activations import Activations
from trajkern.core.cautions import caution, collecting_cautions
from trajkern.core.checks import check_count
from trajkern.core.errors import MissingInputError, SmallDataWarning, UnsuitableDataWarning
from trajkern.core.labels import classes_of, columns_of, labels_at
from trajkern.data.vectors import VectorBatch, as_vector_batch, is_one_batch, split_batch

_FEWEST_GROUPS = 12
"""Fewer different rows than this cannot show what is usual."""
_LISTED_NEIGHBOURS = 5
_DOMINANT_SHARE = 0.99
_MOST_NEIGHBOURS = 1024


def audit(activations: Any, labels: Any = None, *, other: Any = None, k: int = 32, metric: str | None = None) -> Audit:
    """Finds a data set's outliers, duplicates and likely wrong labels, by comparing each row with all the others.

    Args:
        activations: `Activations`, of which the features and any labels are read, or an (N, D) tensor, array or frame,
            or a (vectors, labels) pair. They are left as they are, and are searched on their device.
        labels: A label for each row, in place of any that `activations` has.
        other: A second set in the same form, such as the training set of this test set, to find the overlap with.
        k: The most neighbours that judge a row. More strays of one kind than this hide each other.
        metric: "cosine" or "l2". By default it is "cosine" from 32 columns on.

    Returns:
        The findings for each row.

    Raises:
        MissingInputError: The activations have no features.
        TypeError: The data has another form.
        ValueError: There are no rows, a label is missing, the labels or the second set do not match the rows, or a
            setting is out of range.

    Warns:
        SmallDataWarning: There are too few different rows to judge outliers and labels, or a class is too small.
        UnsuitableDataWarning: A row cannot be compared, one column outweighs the others or is named "label", or the
            features do not tell the classes apart.

    Examples:
        >>> labels = torch.arange(300) % 3
        >>> vectors = torch.eye(3)[labels] + 0.1 * torch.rand(300, 3, generator=torch.Generator().manual_seed(0))
        >>> vectors[7], vectors[20], labels[40] = 5.0, vectors[11], 0
        >>> found = audit(vectors, labels)
        >>> int(found.score.argmin()), int(found.duplicate_of[20]), int(found.suggested_label[40])
        (7, 11, 1)
    """
    check_k(k)
    vectors, batch = _read(activations, labels, None, "the data")
    second = None if other is None else _read(other, None, batch.columns, "other")[0]
    if second is not None and second.shape[1] != vectors.shape[1]:
        raise ValueError(f"other has {second.shape[1]} columns, but the data has {vectors.shape[1]}")
    with torch.no_grad(), collecting_cautions() as cautions:
        _check_labels(batch)
        fields = _findings(Points.of(vectors, metric), batch.acts, second, k)
    return Audit(**fields, threshold=THRESHOLD, cautions=tuple(map(str, cautions)))


def check_k(k: int) -> None:
    check_count("k", k)
    if k > _MOST_NEIGHBOURS:
        raise ValueError(f"k, the number of neighbours, must be at most {_MOST_NEIGHBOURS}, not {k}")


def _read(data: Any, labels: Any, columns: tuple[str, ...] | None, name: str) -> tuple[Tensor, VectorBatch]:
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | PathLike) or getattr(data, "ndim", 0) > 2:
        raise TypeError(
            f"an audit compares a vector for each row, and {name} seems to be images, texts or paths: pass their "
            "embeddings, or trajkern.extract(model, batches). For a folder, run `trajkern audit`"
        )
    if not is_one_batch(data, name):
        raise TypeError(
            f"{name} must be one set of rows, not batches and not a {type(data).__name__}: pass an (N, D) tensor, "
            "array or frame, or the Activations that trajkern.extract returns"
        )
    vectors, own_labels, _ = split_batch(data, name)
    batch = as_vector_batch(split_batch((vectors, own_labels if labels is None else labels), name), columns, name)
    if batch.acts.features is None:
        raise MissingInputError(f"an audit compares features, and {name} has none: pass the vectors to compare")
    if not len(batch.acts):
        raise ValueError(f"{name} has no rows")
    return batch.acts.features, batch


def _check_labels(batch: VectorBatch) -> None:
    labels = batch.acts.labels
    if labels is not None and (missing := [row for row, label in enumerate(labels.tolist()) if label is None]):
        raise ValueError(f"row {missing[0]} has no label: leave out the rows that have none, or all the labels")
    if named := [column for column in batch.columns or () if column.lower() in ("label", "labels")]:
        caution(
            f"the column {named[0]!r} is compared like the others: if it holds the classes, drop it from the frame "
            "and pass it as labels",
            UnsuitableDataWarning,
        )


def _findings(points: Points, acts: Activations, other: Tensor | None, k: int) -> dict[str, Any]:
    count, labels = len(acts), acts.labels.cpu() if isinstance(acts.labels, Tensor) else acts.labels
    names = None if labels is None else classes_of(labels)
    classes = None if labels is None or names is None else columns_of(labels, names.tolist())
    lengths = points.log_lengths()
    rows = _comparable(points, lengths, "the data", "are outliers with a score of -inf")
    _check_columns(points, rows)

    every = torch.arange(count, device="cpu")
    first, score = every.clone(), torch.full_like(lengths, -torch.inf)
    neighbours = every.new_full((count, _LISTED_NEIGHBOURS), -1)
    suggested, label_score = None if classes is None else classes.clone(), torch.ones_like(lengths)
    if points.are_directions and len(zeros := every[lengths == -torch.inf]):
        first[zeros] = zeros[0]
    graph = build_graph(points, rows, classes, k) if len(rows) else None
    if graph is not None:
        first[rows] = graph.leaders[graph.groups]
        nearest = graph.leaders[graph.neighbours[:, :_LISTED_NEIGHBOURS]]
        neighbours[rows, : nearest.shape[1]] = nearest[graph.groups]
        voters = None if classes is None else group_classes(graph, classes[rows])
        scores = _scores(points, graph, voters, lengths)
        score[rows] = scores[graph.groups]
        if classes is not None and suggested is not None and voters is not None:
            is_judged = (scores >= THRESHOLD) & (len(scores) >= _FEWEST_GROUPS)
            suggested[rows], label_score[rows] = judge_labels(points, graph, classes[rows], voters, is_judged)

    is_mislabelled = torch.zeros_like(every, dtype=torch.bool)
    if classes is not None and names is not None and suggested is not None:
        is_mislabelled = suggested != classes
        _check_classes(names.tolist(), classes)
    overlap = None
    if other is not None:
        second, overlap = points.like(other), torch.full_like(every, -1)
        others = _comparable(second, second.log_lengths(), "other", "match nothing")
        if graph is not None and len(others):
            overlap[rows] = find_overlap(points, rows, graph, second, others)
    return {
        "score": score,
        "is_outlier": score < THRESHOLD,
        "duplicate_of": first.where(first != every, -1),
        "suggested_label": None if names is None or suggested is None else labels_at(names, suggested),
        "is_mislabelled": is_mislabelled,
        "label_score": None if classes is None else label_score,
        "duplicate_in_other": overlap,
        "neighbours": neighbours,
    }


def _scores(points: Points, graph: Graph, classes: Tensor | None, log_lengths: Tensor) -> Tensor:
    if len(graph.leaders) >= _FEWEST_GROUPS:
        lengths = log_lengths[graph.leaders] if points.are_directions else None
        return outlier_scores(graph, classes, lengths, points.are_wide)
    caution(
        f"it takes {_FEWEST_GROUPS} rows that are not duplicates of each other to tell what is usual, and there are "
        f"{len(graph.leaders)}: every score is 0, and only duplicates are found",
        SmallDataWarning,
    )
    return torch.zeros(len(graph.leaders), dtype=torch.float32, device="cpu")


def _comparable(points: Points, log_lengths: Tensor, name: str, outcome: str) -> Tensor:
    """Returns the rows that have a point, and warns of the others."""
    is_bad, is_zero = log_lengths.isnan(), (log_lengths == -torch.inf) & points.are_directions
    for flags, fault in ((is_bad, "has a NaN or an infinity"), (is_zero, "is all zeros, so it has no direction")):
        if flags.any():
            caution(
                f"row {int(flags.nonzero()[0])} of {name} {fault}. Such rows, of which there are {int(flags.sum())}, "
                f"{outcome}",
                UnsuitableDataWarning,
            )
    return (~(is_bad | is_zero)).nonzero()[:, 0]


def _check_columns(points: Points, rows: Tensor) -> None:
    if len(rows) < _FEWEST_GROUPS:
        return
    sample = points.vectors[rows[sample_of(len(rows), 1024)].to(points.vectors.device)].double()
    spreads = (sample - sample.median(0).values).abs().quantile(0.9, 0).square()
    if (spreads > 0).sum() > 1 and spreads.max() > _DOMINANT_SHARE * spreads.sum():
        caution(
            f"column {int(spreads.argmax())} varies so much more than the others that it alone decides what is near: "
            "if the columns have different units, standardise them",
            UnsuitableDataWarning,
        )


def _check_classes(names: list[Any], classes: Tensor) -> None:
    if len(small := (classes.bincount() < SMALLEST_CLASS).nonzero()[:, 0]):
        caution(
            f"the class {names[int(small[0])]!r} has fewer than {SMALLEST_CLASS} rows, too few for neighbours to vouch "
            f"for it. The labels of such classes, of which there are {len(small)}, are not checked",
            SmallDataWarning,
        )
