"""Gives the commands a file of vectors as batches, and declares the options that say how to read it."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trajkern.cli.columns import Columns, choose_columns, listed
from trajkern.data.vector_files import is_vector_file, map_array, open_table
from trajkern.data.vectors import NamedColumns
from trajkern.scorer import Scorer

_FOR_VECTORS = ("labels", "val_labels", "columns", "ignore_columns", "label_column", "name_column")
_FOR_IMAGES = ("image_scale", "model", "architecture", "ema", "model_argument", "layers", "precision")


def add_vector_options(parser: argparse.ArgumentParser, *, labels: bool = False, val: bool = True) -> None:
    group = parser.add_argument_group("vectors", "for an .npy, .npz or Parquet DATA; an .npz's arrays count as columns")
    if labels:
        group.add_argument("--labels", type=Path, metavar="NPY", help="the class of each vector of DATA")
    if labels and val:
        group.add_argument("--val-labels", type=Path, metavar="NPY", help="the class of each vector of --val")
    group.add_argument("--columns", nargs="+", metavar="NAME", help="one column of vectors, or columns of numbers")
    group.add_argument("--ignore-columns", nargs="*", metavar="NAME", help="take all columns of numbers but these")
    group.add_argument("--label-column", metavar="NAME", help="(default: label or labels)")
    group.add_argument("--name-column", metavar="NAME", help="(default: name, names, id or ids)")


def takes_vectors(options: argparse.Namespace) -> bool:
    """Tells whether DATA is a file of vectors, and refuses the options that would then, or else, have no effect."""
    given = {name for name, value in vars(options).items() if value is not None and name != "model_arguments"}
    given |= {"model_argument"} if getattr(options, "model_arguments", None) else set()
    is_vectors = is_vector_file(options.data)
    if name := next((name for name in (_FOR_IMAGES if is_vectors else _FOR_VECTORS) if name in given), None):
        reason = "is read as vectors, which need no model" if is_vectors else "is no .npy, .npz or Parquet file"
        raise ValueError(f"{options.data} {reason}: leave out --{name.replace('_', '-')}")
    if "val" in given and is_vector_file(options.val) != is_vectors:
        raise ValueError(f"--val must be {'a file of vectors' if is_vectors else 'images'}, as DATA is")
    if "val_labels" in given and "val" not in given:
        raise ValueError("--val-labels needs --val")
    return is_vectors


class VectorFile:
    """Iterating gives (vectors, labels, names) for each batch of a file, in order.

    Args:
        path: The file.
        asked: The columns that the user named.
        ignored: The columns of numbers to leave out, or None if the user has not said.
        fitted: The columns that the scorer, or the training data, has.
        labels: An .npy file of labels, which then come from no column.
        labelled: Whether labels are read at all.
    """

    def __init__(
        self,
        path: Path,
        asked: Columns,
        ignored: list[str] | None,
        fitted: Columns,
        labels: Path | None = None,
        labelled: bool = True,
    ) -> None:
        self._table = table = open_table(path)
        self._fitted = fitted
        self._is_bare = path.suffix.lower() == ".npy"
        if self._is_bare and (any(asked) or ignored):
            raise ValueError(f"{path} is one array, with no columns to name: its labels come from --labels")
        if labels and asked.label:
            raise ValueError("the labels come from --labels or from --label-column, not from both")
        chosen = Columns([*table.kinds]) if self._is_bare else choose_columns(table, asked, ignored, fitted)
        if set(chosen.vectors) == set(fitted.vectors):
            chosen = chosen._replace(vectors=fitted.vectors)
        self.columns = chosen._replace(label=None) if labels or not labelled else chosen
        self.rows = table.rows(chosen.vectors[0])
        # Columns that stand in for the fit's are taken by position.
        self._is_named = not fitted.vectors or chosen.vectors == fitted.vectors
        self._labels_path, self._labels = labels, None if labels is None else map_array(labels)
        if self._labels is not None and self._labels.shape not in ((self.rows,), (self.rows, 1)):
            raise ValueError(
                f"{path} has {self.rows} vectors, but {labels} has the shape {self._labels.shape}: "
                "give one label for each vector"
            )
        self.has_labels = bool(labels or self.columns.label)
        if not self._is_bare:
            print(self._account(labelled))

    @classmethod
    def of(cls, options: argparse.Namespace, fitted: Columns, *, labelled: bool = True) -> "VectorFile":
        """Opens DATA as the options say."""
        asked = Columns(options.columns or (), options.label_column, options.name_column)
        return cls(options.data, asked, options.ignore_columns, fitted, getattr(options, "labels", None), labelled)

    def val_of(self, options: argparse.Namespace) -> "VectorFile | None":
        """Opens `--val` with this file's columns."""
        if options.val is None:
            return None
        if options.val.exists() and options.val.samefile(options.data):
            raise ValueError("--val must be apart from DATA, but is the same file")
        return self.alike(options.val, options.val_labels)

    def alike(self, path: Path, labels: Path | None = None, *, labelled: bool = True) -> "VectorFile":
        """Opens another file with this file's columns."""
        other = VectorFile(path, Columns(), None, self._fitted if self._is_bare else self.columns, labels, labelled)
        other._is_named &= self._is_named or self._is_bare
        return other

    @property
    def metadata(self) -> dict[str, str]:
        """Returns what `fitted_columns` reads back from a scorer's file."""
        return {} if self._is_bare else {"trajkern_columns": json.dumps(self.columns._asdict())}

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray | None, list[str] | None]]:
        vectors, label, name = self.columns
        start = 0
        for batch in self._table.batches(list(dict.fromkeys(filter(None, [*vectors, label, name])))):
            rows: Any = batch[vectors[0]]
            stop = start + len(rows)
            if rows.ndim == 1:
                rows = np.column_stack([batch[column] for column in vectors])
                rows = NamedColumns(rows, tuple(vectors)) if self._is_named else rows
            labels = batch[label] if label else None if self._labels is None else self._labels[start:stop]
            names = [_text(each) for each in batch[name].tolist()] if name else None
            yield rows, None if labels is None else self._classes(labels, start), names
            start = stop

    def _classes(self, labels: np.ndarray, start: int) -> np.ndarray:
        """Returns integers or text, so that a class is the same in every kind of file."""
        source = self._labels_path or f"{self.columns.label!r} of {self._table.path}"
        if labels.size != len(labels):
            raise ValueError(f"{source} has several values in a row, but a label is one class")
        values = labels.ravel().tolist()
        for row, value in enumerate(values, start):
            if value is None or (isinstance(value, float) and not value.is_integer()):
                raise ValueError(f"row {row} of {source} is {value}, but a label is a whole number or text")
        return np.array([int(value) if isinstance(value, int | float) else _text(value) for value in values])

    def _account(self, labelled: bool) -> str:
        vectors, label, name = self.columns
        parts = [f"vectors from {f'{len(vectors)} columns: ' * (len(vectors) > 1)}{listed(vectors)}"]
        parts += [f"labels from {label!r}" if label else "no labels"] if labelled and not self._labels_path else []
        parts += [f"names from {name!r}"] if name else []
        unused = [column for column in self._table.kinds if column not in (*vectors, label, name)]
        parts += [f"not used: {listed(unused)}"] if unused else []
        return f"{self._table.path}: {'; '.join(parts)}"


def fitted_columns(scorer: Scorer, metadata: Mapping[str, str]) -> Columns:
    """Returns the columns that `trajkern fit` read, or those of the frame that Python fitted on."""
    recorded = Columns(**json.loads(metadata.get("trajkern_columns", "{}")))
    return recorded._replace(vectors=list(scorer.columns)) if scorer.columns else recorded


def _text(value: Any) -> str:
    return "" if value is None else value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
