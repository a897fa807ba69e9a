"""Holds what a model computed for a set of inputs, which is all that detectors read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajkern.core.devices import on_scoring_device, scoring_device
from trajkern.core.tensors import as_array, as_tensor

Labels = Tensor | np.ndarray


def as_labels(values: Any) -> Labels:
    """Returns integer labels as an int64 tensor, and any others (class names, say) as a NumPy array."""
    if isinstance(values, Tensor) and not (values.is_floating_point() or values.dtype == torch.bool):
        labels: Labels = on_scoring_device(values).to(torch.int64)
    else:
        array = as_array(values)
        if array.dtype.kind == "u" and (array > np.iinfo(np.int64).max).any():
            raise ValueError(f"label {array.max()} does not fit in int64: pass the labels as strings")
        is_integer = array.dtype.kind in "iu" or (array.size == 0 and array.dtype.kind == "f")
        labels = torch.from_numpy(array.astype(np.int64)) if is_integer else array
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"labels must have shape (N,), one label per row, not {tuple(labels.shape)}")
    return labels


class FittedHead(NamedTuple):
    """This is a (W, b) that trajkern fitted, which a detector may trust less than a model's own."""

    weight: Tensor
    bias: Tensor


def as_head(head: tuple[Any, Any]) -> tuple[Tensor, Tensor]:
    """Returns (W, b) as float32 copies, which further training of the model cannot change. b may be None."""
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise ValueError(f"head must be W (C, D) and b (C,), as a pair, not a {type(head).__name__}")
    weight = as_tensor(head[0], "the head's W")
    bias = weight.new_zeros(weight.shape[:1]) if head[1] is None else as_tensor(head[1], "the head's b")
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        raise ValueError(f"head must be W (C, D) and b (C,), not {tuple(weight.shape)} and {tuple(bias.shape)}")
    weight, bias = (on_scoring_device(part.detach()).to(torch.float32, copy=True) for part in (weight, bias))
    if not (weight.sum() + bias.sum()).isfinite():
        raise ValueError("the head has a NaN or an infinity")
    return weight, bias


def _as_matrix(values: Any, name: str) -> Tensor:
    matrix = on_scoring_device(as_tensor(values, name))
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise ValueError(f"{name} must have shape (N, width), one row per input, not {tuple(matrix.shape)}")
    if matrix.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    if matrix.requires_grad:
        matrix = matrix.detach()
    return matrix if matrix.is_floating_point() else matrix.float()


def _as_ids(values: Any) -> Tensor:
    ids = as_tensor(values, "ids")
    if ids.ndim != 1 or (ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)):
        raise ValueError(f"ids must be integers of shape (N,), not {ids.dtype} of shape {tuple(ids.shape)}")
    return on_scoring_device(ids).long()


class Activations:
    """Activations hold one row for each input. Every field is optional, and takes a tensor or a NumPy array.

    The arguments become attributes of the same names. Indexing selects rows from every field. Tensors from a device
    without float64, such as `mps`, are copied to the CPU.

    Args:
        features: The (N, D) input of the head's last linear layer, or the pooled output of a model with no head.
        logits: The (N, C) output of the head.
        states: One pooled (N, width) tensor for each block, in the order of the forward pass.
        labels: The (N,) or (N, 1) labels. Integers become an int64 tensor, and any others a NumPy array.
        readings: Lists of (N, width) tensors, under the key of each reading that `extract` was asked for.
        ids: One integer for each row, which follows it through indexing and joining. No detector reads it.

    Raises:
        TypeError: A field does not hold real numbers, or `states` is a single array.
        ValueError: A field has the wrong shape, the fields differ in their number of rows, or an id is no integer.

    Examples:
        >>> acts = Activations(features=torch.zeros(3, 8), labels=["oak", "elm", "oak"], ids=[10, 11, 12])
        >>> oaks = acts[acts.labels == "oak"]
        >>> oaks
        Activations(features=(2, 8), labels=(2,), ids=(2,))
        >>> oaks.ids.tolist()
        [10, 12]
    """

    ids: Tensor | None = None  # for objects that were pickled before there were ids

    def __init__(
        self,
        features: Any = None,
        logits: Any = None,
        states: Sequence[Any] | None = None,
        labels: Any = None,
        readings: Mapping[str, Sequence[Any]] | None = None,
        ids: Any = None,
    ) -> None:
        if isinstance(states, Tensor | np.ndarray):
            raise TypeError(
                f"states must be a list with one (N, width) array per block, not one array of shape "
                f"{tuple(states.shape)}; for a tensor of shape (N, blocks, width), pass states.unbind(1)"
            )
        self.features = None if features is None else _as_matrix(features, "features")
        self.logits = None if logits is None else _as_matrix(logits, "logits")
        self.states = [_as_matrix(state, f"states[{block}]") for block, state in enumerate(states or ())] or None
        self.labels = None if labels is None else as_labels(labels)
        self.readings = {key: [_as_matrix(part, key) for part in parts] for key, parts in (readings or {}).items()}
        self.ids = None if ids is None else _as_ids(ids)

        rows = {name: field.shape[0] for name, field in self._fields().items()}
        if any(count != next(iter(rows.values())) for count in rows.values()):  # a traced size has no hash
            counts = ", ".join(f"{name} has {count}" for name, count in rows.items())
            raise ValueError(f"every field needs the same number of rows, but {counts}")

    def __len__(self) -> int:
        return next((field.shape[0] for field in self._fields().values()), 0)

    def __getitem__(self, index: Any) -> Activations:
        """Selects rows by a slice, indices or a mask. A single integer gives one row, still two-dimensional."""
        if isinstance(index, slice) and (index.step or 1) > 0:
            return self._map(lambda field: field[index])
        if isinstance(index, Tensor):
            index = index.cpu().numpy()
        rows = np.atleast_1d(np.arange(len(self))[index])  # NumPy checks the bounds, which CUDA would not survive
        places = torch.from_numpy(rows.copy())
        return self._map(lambda x: x.index_select(0, places.to(x.device)) if isinstance(x, Tensor) else x[rows])

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={tuple(field.shape)}" for name, field in self._fields().items())
        return f"Activations({shapes})"

    def replace(self, **fields: Any) -> Activations:
        """Exchanges some fields.

        Args:
            **fields: The new values, under the constructor's names. None removes a field.

        Returns:
            New activations, which share the other fields with these.

        Raises:
            ValueError: A new value has the wrong shape or number of rows.
        """
        return Activations(**arguments_of(self) | fields)

    def to(self, device: torch.device | str) -> Activations:
        """Moves every tensor to a device.

        Args:
            device: The device. For one without float64, such as `mps`, they go to the CPU.

        Returns:
            New activations. These stay where they are.
        """
        device = scoring_device(device)
        return self._map(lambda field: field.to(device) if isinstance(field, Tensor) else field)

    @staticmethod
    def concatenate(parts: Iterable[Activations]) -> Activations:
        """Joins the rows of several activations.

        Args:
            parts: Activations with the same fields, widths and kind of label. Empty ones are ignored.

        Returns:
            A copy of all their rows, in order.

        Raises:
            ValueError: There are no parts, or they do not match.
        """
        parts = list(parts)
        if not parts:
            raise ValueError("there are no activations to concatenate")
        parts = [part for part in parts if len(part)] or parts[:1]
        _check_alike(parts)
        return Activations(**map_nested(_joined, *map(arguments_of, parts)))

    def _fields(self) -> dict[str, Labels]:
        lists = {"states": self.states or (), **self.readings}
        listed = {f"{name}[{block}]": part for name, parts in lists.items() for block, part in enumerate(parts)}
        fields = {"features": self.features, "logits": self.logits, **listed, "labels": self.labels, "ids": self.ids}
        return {name: field for name, field in fields.items() if field is not None}

    def _map(self, convert: Callable[[Any], Labels]) -> Activations:
        return Activations(**map_nested(convert, arguments_of(self)))


def arguments_of(acts: Activations) -> dict[str, Any]:
    """Returns the constructor's arguments, with lists for sequences. A user may have added or replaced attributes."""
    arguments = {name: getattr(acts, name) for name in ("features", "logits", "labels", "ids")}
    readings = {key: list(parts) for key, parts in acts.readings.items()}
    return arguments | {"states": list(acts.states or ()), "readings": readings}


def map_nested(convert: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `convert` to the matching values of nested dicts and lists, as from `arguments_of`. None stays None."""
    if isinstance(first, dict):
        return {key: map_nested(convert, first[key], *(other.get(key) for other in others)) for key in first}
    if isinstance(first, list):
        return [map_nested(convert, item, *(other[i] for other in others)) for i, item in enumerate(first)]
    return None if first is None else convert(first, *others)


def gather_rows(parts: Sequence[Activations], rows: np.ndarray) -> Activations:
    """Returns `Activations.concatenate(parts)[rows]` for ascending `rows`, and copies only those."""
    parts = [part for part in parts if len(part)] or parts[:1]
    _check_alike(parts)
    starts = np.cumsum([0, *map(len, parts)])
    own = [run - start for run, start in zip(np.split(rows, rows.searchsorted(starts[1:-1])), starts, strict=False)]

    def gather(*pieces: Any) -> Labels:
        first = pieces[0]
        if not isinstance(first, Tensor):
            return np.concatenate([piece[places] for piece, places in zip(pieces, own, strict=True)])
        dtype = reduce(torch.promote_types, (piece.dtype for piece in pieces))
        result = first.new_empty(len(rows), *first.shape[1:], dtype=dtype)
        for piece, places, out in zip(pieces, own, result.split(list(map(len, own))), strict=True):
            torch.index_select(piece.to(dtype), 0, torch.from_numpy(places).to(piece.device), out=out)
        return result

    return Activations(**map_nested(gather, *map(arguments_of, parts)))


def _check_alike(parts: Sequence[Activations]) -> None:
    layouts = [{name: (isinstance(x, Tensor), x.shape[1:]) for name, x in part._fields().items()} for part in parts]
    for part, layout in zip(parts, layouts, strict=True):
        if layout != layouts[0]:
            raise ValueError(
                f"parts must have the same fields, widths and kind of label, but got {parts[0]} and {part}"
            )


def _joined(*pieces: Any) -> Labels:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)
