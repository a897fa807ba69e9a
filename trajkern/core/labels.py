"""Maps a user's labels, of any type, to the columns of a classifier and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Labels, as_labels
from trajkern.core.tensors import as_array

MAX_LABEL_BYTES = 1 << 30
"""This limits the memory of loaded labels, since NumPy pads each name to the width that a file declares."""


def check_labels(labels: Iterable[Any]) -> None:
    try:
        is_missing = any(label != label for label in labels)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself
        is_missing = True
    if is_missing:
        raise ValueError("a label is NaN: leave out the rows that have no label, or all the labels")


def sorted_labels(labels: Iterable[Any]) -> list[Any]:
    return sorted(set(labels), key=lambda label: (type(label).__name__, label))


def classes_of(labels: Labels) -> Labels:
    """Returns the distinct labels in sorted order."""
    check_labels(values := labels.tolist())
    return as_labels(np.array(sorted_labels(values), dtype=object if labels.dtype == object else None))


def columns_of(labels: Labels, classes: list[Any]) -> Tensor:
    """Returns each label's position in `classes`, or −1 if it is not there."""
    column_of = {label: column for column, label in enumerate(classes)}
    return torch.tensor([column_of.get(label, -1) for label in labels.tolist()], dtype=torch.int64)


def labels_at(classes: Labels, columns: Tensor) -> Labels:
    """Returns the label of each of the columns."""
    return classes.to(columns.device)[columns] if isinstance(classes, Tensor) else classes[as_array(columns)]


def dump_labels(labels: Labels) -> dict[str, Any]:
    """Returns the labels in a form that JSON can hold, and that `restore_labels` reads."""
    labels = as_array(labels)
    # Latin-1 gives every byte a character.
    values = (np.char.decode(labels, "latin-1") if labels.dtype.kind == "S" else labels).tolist()
    if unknown := [value for value in values if not isinstance(value, str | int | float | None)]:
        raise TypeError(f"a file holds labels that are numbers, strings or bytes, not {unknown[0]!r}")
    return {"values": values, "dtype": labels.dtype.str}


def restore_labels(dumped: dict[str, Any]) -> Labels:
    dtype = np.dtype(dumped["dtype"])
    if (size := dtype.itemsize * max(1, len(dumped["values"]))) > MAX_LABEL_BYTES:
        raise ValueError(f"its labels would take {size:,} bytes, over the limit of {MAX_LABEL_BYTES:,}")
    values = [value.encode("latin-1") if dtype.kind == "S" else value for value in dumped["values"]]
    return as_labels(np.array(values, dtype))
