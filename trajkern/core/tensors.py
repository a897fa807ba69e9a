"""Converts what callers pass to tensors and to NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.devices import on_scoring_device


def as_tensor(values: Any, name: str, *, allow_bool: bool = True) -> Tensor:
    """Returns a tensor as it is, and converts an array or a list of real numbers. Errors call the values `name`."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} must be dense, not a sparse {type(values).__name__}: pass its .toarray()")
    array = np.asarray(values)
    if array.dtype.kind not in ("biuf" if allow_bool else "iuf"):
        raise TypeError(
            f"{name} must be a tensor or an array of real numbers, not {type(values).__name__} of {array.dtype}"
        )
    return from_array(array)


def as_dense_tensor(values: Any, name: str) -> Tensor:
    """Returns `values` as a tensor whose memory a kernel can read: dense, and detached from autograd."""
    tensor = as_tensor(values, name, allow_bool=False)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError(f"{name} must be a dense tensor that holds data")
    return on_scoring_device(tensor.detach() if tensor.requires_grad else tensor).resolve_neg()


def from_array(array: np.ndarray) -> Tensor:
    """Returns a tensor that shares the array's memory, or a copy where torch cannot share it."""
    # torch cannot share read-only or unaligned memory, a foreign byte order, or long doubles.
    array = np.require(array, np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("="), ["C", "A", "W"])
    # NumPy lets an axis of length 1 have any stride, and torch does not.
    has_odd_stride = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return torch.from_numpy(array.copy() if has_odd_stride else array)


def as_array(values: Any, *, float64: bool = False) -> np.ndarray:
    """Returns a tensor on any device, an array or a list as a NumPy array, in its own type or in float64."""
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        return (tensor.double() if float64 else tensor).numpy()  # NumPy could not widen bfloat16
    return np.asarray(values, np.float64 if float64 else None)


def restored_like(saved: Any, like: Tensor, rows: int | None = None) -> Tensor:
    """Returns a copy of a saved tensor on the device of `like`, after checking that it is finite and of that form.

    `rows` replaces the first size of `like`.
    """
    shape = tuple(like.shape) if rows is None else (rows, *like.shape[1:])
    if not isinstance(saved, Tensor) or saved.shape != shape or saved.dtype != like.dtype:
        found = f"{saved.dtype} of shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else type(saved).__name__
        raise ValueError(f"a saved statistic is {found}, not {like.dtype} of shape {shape}")
    if not saved.isfinite().all():
        raise ValueError("a saved statistic has a NaN or an infinity")
    return saved.to(like.device, copy=True)


def checked_count(saved: Any) -> int:
    if type(saved) is not int or saved < 0:
        raise ValueError(f"a saved count is {saved!r}")
    return saved
