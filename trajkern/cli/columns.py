"""Decides which columns of a file are the vectors, the labels and the names, and asks where the file does not say."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trajkern.core.errors import hint
from trajkern.data.vector_files import Table

_LABELS = ("label", "labels")
_NAMES = ("name", "names", "id", "ids")
_NO_MEASUREMENT = re.compile(r"(?:^|[\W_])(?i:ids?|index|idx|key|label|target|class|unnamed)(?:$|[\W_])|[a-z]I[dD]$")


class Columns(NamedTuple):
    """This names the columns of each role. The vectors are one column of vectors, or columns of single numbers."""

    vectors: Sequence[str] = ()
    label: str | None = None
    name: str | None = None


def choose_columns(table: Table, asked: Columns, ignored: Sequence[str] | None, fitted: Columns) -> Columns:
    """Takes for each role what the user asked for, or else what the fit took, or else what can only be meant."""
    for column in (*asked.vectors, asked.label, asked.name, *(ignored or ())):
        if column is not None and column not in table.kinds:
            advice = hint(column, table.kinds, f"it has {listed(table.kinds)}")
            raise ValueError(f"{table.path} has no column {column!r}: {advice}")
    if both := {asked.label, asked.name} & set(asked.vectors):
        raise ValueError(f"{both.pop()!r} cannot be part of the vectors, and their label or name too")
    vectors = asked.vectors or (fitted.vectors if set(fitted.vectors) <= table.kinds.keys() else ())
    free = [column for column in table.kinds if column not in {*vectors, asked.label, asked.name, *(ignored or ())}]

    label = asked.label or (fitted.label if fitted.label in free else None)
    if label is None and (labels := [column for column in free if column.lower() in _LABELS]):
        if len(labels) > 1:
            raise ValueError(f"{table.path} has labels in {listed(labels)}: choose one with --label-column")
        label = labels[0]
    names = [fitted.name, *(column for word in _NAMES for column in free if column.lower() == word), *table.index]
    name = asked.name or next((column for column in names if column in free and column != label), None)

    rest = [column for column in free if column not in (label, name, *table.index)]
    chosen = Columns(vectors or _only_vectors(table, rest, fitted, ignored is not None), label, name)
    _check(table, chosen)
    return chosen


def listed(columns: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(map(repr, columns)), 200, placeholder=" ...") or "none"


def _only_vectors(table: Table, columns: list[str], fitted: Columns, takes_the_rest: bool) -> list[str]:
    if len(vectors := [column for column in columns if table.kinds[column] == "vectors"]) > 1:
        raise ValueError(f"{table.path} has vectors in {listed(vectors)}: choose one with --columns")
    if vectors:
        return vectors
    if not (numbers := [column for column in columns if table.kinds[column] != "other"]):
        raise ValueError(
            f"{table.path} has no vectors, which are (N, D) numbers, a column of lists or columns of numbers: "
            f"it has {listed(table.kinds)}"
        )
    if missing := [column for column in fitted.vectors if column not in table.kinds]:
        raise ValueError(
            f"{table.path} lacks {listed(missing)}, which the fit had. If the columns have other names, give those "
            "with --columns, in the fit's order"
        )
    doubtful = [column for column in numbers if table.kinds[column] == "integers" or _NO_MEASUREMENT.search(column)]
    if doubtful and not takes_the_rest:
        raise ValueError(
            f"in {table.path}, {listed(doubtful)} may be ids or labels, and no part of the vectors. Name the vectors' "
            "columns with --columns, or those to leave out with --ignore-columns (with no name, all are taken), "
            "or use --label-column and --name-column"
        )
    return numbers


def _check(table: Table, chosen: Columns) -> None:
    first = chosen.vectors[0]
    for column in chosen.vectors:
        if table.kinds[column] == "other" or (table.kinds[column] == "vectors" and len(chosen.vectors) > 1):
            raise ValueError(
                f"{column!r} of {table.path} cannot be taken: the vectors are one column of vectors, or columns of "
                "single numbers. Choose with --columns"
            )
    for other in filter(None, [*chosen.vectors, chosen.label, chosen.name]):
        if table.rows(other) != table.rows(first):
            raise ValueError(
                f"in {table.path}, {first!r} has {table.rows(first)} rows and {other!r} {table.rows(other)}"
            )
    if not table.rows(first):
        raise ValueError(f"{table.path} has no rows")
