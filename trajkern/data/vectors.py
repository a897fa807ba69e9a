"""Turns the forms in which vectors come, such as arrays, frames and pairs, into batches of `Activations`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, as_labels
from trajkern.core.tensors import as_dense_tensor, as_tensor

BATCH_ROWS = 2048
_FORMS = "an (N, D) tensor, array or frame, a (vectors, labels) pair, or Activations"


class VectorBatch(NamedTuple):
    """This holds some rows, their names if they have any, and the names of the columns if they came as a frame."""

    acts: Activations
    names: Any = None
    columns: tuple[str, ...] | None = None


@dataclass(frozen=True)
class NamedColumns:
    """This is as much of a frame as a scorer reads, so that a Parquet file needs no pandas."""

    values: np.ndarray
    columns: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: slice) -> "NamedColumns":
        return NamedColumns(self.values[rows], self.columns)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.values


def split_batches(data: Any, name: str) -> Iterator[tuple[Any, ...]]:
    """Yields (vectors, labels, names) for one batch or an iterable of them, in pieces of bounded size.

    The vectors are not converted yet, so a memory-mapped array is never read whole.
    """
    if not _is_matrix(data) and (isinstance(data, Mapping | str | bytes) or not _is_iterable(data)):
        raise TypeError(f"{name} must be {_FORMS}, or an iterable of those, not a {type(data).__name__}")
    for batch in [data] if is_one_batch(data, name) else data:
        vectors, labels, names = split_batch(batch, name)
        for start in range(0, _row_count(vectors), BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            yield tuple(
                None if part is None else getattr(part, "iloc", part)[rows] for part in (vectors, labels, names)
            )


def is_one_batch(data: Any, name: str) -> bool:
    return _is_matrix(data) or _is_labelled(data, name)


def split_batch(batch: Any, name: str) -> tuple[Any, Any, Any]:
    """Returns the vectors of one batch, its labels or None, and its names or None."""
    is_pair = isinstance(batch, tuple | list) and batch and not _is_matrix(batch)
    parts: tuple[Any, ...] = (*batch, None, None) if is_pair else (batch, None, None)
    vectors, labels, names = parts[:3]
    if not _is_matrix(vectors):
        raise TypeError(f"a batch of {name} must be {_FORMS}, not a {type(vectors).__name__}")
    if isinstance(vectors, tuple | list):
        vectors = np.asarray(vectors)
    if not isinstance(vectors, Activations):
        _check_shape(tuple(vectors.shape), name)
    rows = _row_count(vectors)
    if labels is not None and len(labels := as_labels(labels)) != rows:
        raise ValueError(f"{name} has {rows} vectors but {len(labels)} labels")
    return vectors, labels, list(names) if hasattr(names, "__len__") and len(names) == rows else None


def as_vector_batch(parts: tuple[Any, ...], columns: Sequence[str] | None, name: str) -> VectorBatch:
    """Converts what `split_batch` returned. Of a frame with named columns, it takes `columns` if they are given."""
    vectors, labels, names = parts
    if isinstance(vectors, Activations):
        return VectorBatch(vectors if labels is None else vectors.replace(labels=labels), names)
    keys = tuple(getattr(vectors, "columns", ()))
    found, is_named = tuple(map(str, keys)), keys != tuple(range(len(keys)))  # pandas numbers columns without names
    if is_named and columns is not None and found != tuple(columns):
        if missing := [column for column in columns if column not in found]:
            raise ValueError(f"{name} lacks {len(missing)} of the fitted columns, such as {missing[0]!r}")
        vectors, found = vectors[[keys[found.index(column)] for column in columns]], tuple(columns)
    return VectorBatch(Activations(as_vectors(vectors, name), labels=labels), names, found if is_named else None)


def as_vectors(values: Any, name: str) -> Tensor:
    """Returns the values in float32, or in float64 if their type has more digits than that."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    elif hasattr(values, "iloc") and not all(isinstance(t, np.dtype) and t.kind in "iuf" for t in set(values.dtypes)):
        if others := [column for column, dtype in values.dtypes.items() if dtype.kind not in "biuf"]:
            raise TypeError(f"the column {others[0]!r} of {name} does not hold numbers: drop it, or pass it as labels")
        values = values.to_numpy(np.float64, na_value=np.nan)
    return widened(as_dense_tensor(as_tensor(values, name), name))


def widened(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32 or tensor.is_complex():  # `Activations` refuses the latter
        return tensor
    return tensor.float() if tensor.element_size() <= 2 else tensor.double()


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 1:
        raise ValueError(
            f"{name} must have shape (N, D), one row for each vector, not {shape}: use x[None] for one vector, "
            "x[:, None] for one column, or stack single vectors into a batch"
        )
    if len(shape) != 2 or not shape[1]:
        raise ValueError(
            f"{name} must have shape (N, D), one row for each vector, not {shape}: a scorer without a model takes "
            "only vectors, so pool these, or give Scorer the model"
        )


def _row_count(vectors: Any) -> int:
    return len(vectors) if isinstance(vectors, Activations) else int(vectors.shape[0])


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _is_matrix(data: Any) -> bool:
    """Tells whether `data` is meant as the vectors themselves, whatever its shape, and not as a pair or as batches."""
    if isinstance(data, tuple | list):
        first = data[0] if data else None
        return isinstance(first[0] if isinstance(first, tuple | list) and first else first, Number)
    # A Hugging Face data set has a shape too, but gives batches.
    return isinstance(data, Activations) or (hasattr(data, "shape") and hasattr(data, "dtype")) or _is_frame(data)


def _is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "__array__")


def _is_labelled(data: Any, name: str) -> bool:
    """Tells a bare (vectors, labels) pair from two batches of vectors."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3) or not _is_matrix(data[0]):
        return False
    vectors, labels = data[:2]
    if labels is None:
        return True
    if isinstance(labels, tuple | list):
        return bool(labels) and not isinstance(labels[0], tuple | list) and not getattr(labels[0], "ndim", 0)
    shape, first = tuple(getattr(labels, "shape", ())), tuple(getattr(vectors, "shape", ()))
    if shape[1:] != (1,) or first != shape:
        return len(shape) == 1 or (shape[1:] == (1,) and first[1:] != (1,))
    if getattr(vectors, "dtype", None) != getattr(labels, "dtype", None):
        raise ValueError(
            f"{name} holds two columns of shape {shape}, which may be vectors and labels or two batches: "
            "give labels the shape (N,), or give batches one dtype"
        )
    return False
