"""What a model computed for a set of inputs: the one thing that detectors read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.tensors import as_array, as_tensor

Labels = Tensor | np.ndarray


def as_labels(values: Any) -> Labels:
    """Return integer labels as an int64 tensor, and any others (class names, say) as a NumPy array."""
    if isinstance(values, Tensor) and not (values.is_floating_point() or values.dtype == torch.bool):
        labels: Labels = values.to(torch.int64)
    else:
        array = as_array(values)
        if array.dtype.kind == "u" and (array > np.iinfo(np.int64).max).any():
            raise ValueError(f"label {array.max()} does not fit in int64: pass the labels as strings")
        is_integer = array.dtype.kind in "iu" or (array.size == 0 and array.dtype.kind == "f")
        labels = torch.from_numpy(array.astype(np.int64)) if is_integer else array
    if labels.ndim != 1:
        raise ValueError(f"labels must have shape (N,), one label per row, not {tuple(labels.shape)}")
    return labels


def as_head(head: tuple[Any, Any]) -> tuple[Tensor, Tensor]:
    """(W, b) as float32 copies, so that training the model further cannot reach them. b may be None."""
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise ValueError(f"head must be W (C, D) and b (C,), as a pair, not a {type(head).__name__}")
    weight = as_tensor(head[0], "the head's W")
    bias = weight.new_zeros(weight.shape[:1]) if head[1] is None else as_tensor(head[1], "the head's b")
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        raise ValueError(f"head must be W (C, D) and b (C,), not {tuple(weight.shape)} and {tuple(bias.shape)}")
    weight, bias = (part.detach().to(torch.float32, copy=True) for part in (weight, bias))
    if not (weight.sum() + bias.sum()).isfinite():
        raise ValueError("the head has a NaN or an infinity")
    return weight, bias


def _as_matrix(values: Any, name: str) -> Tensor:
    matrix = as_tensor(values, name)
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
    return ids.long()


class Activations:
    """One row per input. Every field is optional, and takes a tensor or a NumPy array.

    Attributes:
        features: (N, D), the input of the head's last linear layer, or the pooled output of a model with no head.
        logits: (N, C).
        states: one pooled (N, width) tensor per block, in the order of the forward pass.
        labels: (N,), an int64 tensor for integer labels, otherwise a NumPy array.
        readings: lists of (N, width) tensors, under the key of each reading that `extract` was asked for.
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
        """Select rows by a slice, indices or a mask. A single integer gives one row, still two-dimensional."""
        if isinstance(index, slice) and (index.step or 1) > 0:
            return self._map(lambda tensor: tensor[index], lambda array: array[index])
        if isinstance(index, Tensor):
            index = index.cpu().numpy()
        rows = np.atleast_1d(np.arange(len(self))[index])  # NumPy checks the bounds, which CUDA would not survive
        return self._map(lambda tensor: tensor[torch.from_numpy(rows.copy())], lambda array: array[rows])

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={tuple(field.shape)}" for name, field in self._fields().items())
        return f"Activations({shapes})"

    def replace(self, **fields: Any) -> Activations:
        """Return these activations with some fields exchanged."""
        return Activations(**vars(self) | fields)

    def to(self, device: torch.device | str) -> Activations:
        """Return these activations with every tensor on `device`."""
        return self._map(lambda tensor: tensor.to(device), lambda array: array)

    @staticmethod
    def concatenate(parts: Iterable[Activations]) -> Activations:
        """Join the rows of `parts`, which must have the same fields and widths."""
        parts = list(parts)
        if not parts:
            raise ValueError("there are no activations to concatenate")
        parts = [part for part in parts if len(part)] or parts[:1]
        fields = [part._fields() for part in parts]
        layouts = [
            {name: (isinstance(field, Tensor), field.shape[1:]) for name, field in part.items()} for part in fields
        ]
        for part, layout in zip(parts, layouts, strict=True):
            if layout != layouts[0]:
                raise ValueError(
                    f"parts must have the same fields, widths and kind of label, but got {parts[0]} and {part}"
                )

        def join(name: str) -> Labels | None:
            pieces: list[Any] = [part[name] for part in fields if name in part]
            if not pieces:
                return None
            return torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)

        states = [join(f"states[{block}]") for block in range(len(parts[0].states or ()))]
        readings = {key: [join(f"{key}[{i}]") for i in range(len(each))] for key, each in parts[0].readings.items()}
        return Activations(join("features"), join("logits"), states, join("labels"), readings, join("ids"))

    def _fields(self) -> dict[str, Labels]:
        lists = {"states": self.states or (), **self.readings}
        listed = {f"{name}[{block}]": part for name, parts in lists.items() for block, part in enumerate(parts)}
        fields = {"features": self.features, "logits": self.logits, **listed, "labels": self.labels, "ids": self.ids}
        return {name: field for name, field in fields.items() if field is not None}

    def _map(self, on_tensor: Callable[[Tensor], Tensor], on_array: Callable[[np.ndarray], np.ndarray]) -> Activations:
        def apply(field: Labels | None) -> Labels | None:
            if field is None:
                return None
            return on_tensor(field) if isinstance(field, Tensor) else on_array(field)

        states = [on_tensor(state) for state in self.states or ()]
        readings = {key: list(map(on_tensor, parts)) for key, parts in self.readings.items()}
        return Activations(
            apply(self.features), apply(self.logits), states, apply(self.labels), readings, apply(self.ids)
        )
