"""Turns what callers pass into the dense float32, float64 and int64 tensors that the kernels read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.tensors import as_dense_tensor

Array = Tensor | np.ndarray

_PIECE_ELEMENTS = 1 << 24
_KERNEL_DTYPES = (torch.float32, torch.float64)
_INTEGER_DTYPES = {getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def as_floats(value: Any, name: str, shape: tuple[int | str, ...]) -> Tensor:
    """Returns `value` in float32 or float64, checked against `shape`, in which a letter stands for any size."""
    tensor = as_dense_tensor(value, name)
    if tensor.dtype not in _KERNEL_DTYPES:
        is_packed = str(tensor.dtype).endswith("_x2")  # two numbers in an element, which torch cannot convert
        if is_packed or not (tensor.is_floating_point() or tensor.dtype in _INTEGER_DTYPES):
            raise TypeError(f"{name} must hold real numbers, not {tensor.dtype}")
        tensor = tensor.float() if tensor.element_size() <= 2 else tensor.double()
    _check_shape(tensor, name, shape)
    return tensor.contiguous()


def as_batch(value: Any, name: str, row_shape: tuple[int, ...]) -> Tensor:
    """Does what `as_floats` does, but quickly enough for a GPU call that takes a few microseconds."""
    if (
        type(value) is Tensor
        and value.dtype is torch.float32
        and value.layout is torch.strided
        and (value.is_cuda or value.is_cpu)
        and not (value.requires_grad or value.is_nested or value.is_neg())
        and value.shape[1:] == row_shape
    ):
        return value.contiguous()
    return as_floats(value, name, ("N", *row_shape))


def as_parameter(value: Any, name: str, shape: tuple[int | str, ...]) -> Tensor:
    """Returns a copy that the caller's later writes cannot reach, after checking that it is finite and not empty."""
    tensor = as_filled(value, name, shape)
    check_finite(tensor, name)
    return tensor.clone()


def as_variance(value: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns a float32 copy, after checking that it is finite and positive."""
    variance = as_parameter(value, "variance", shape).float()
    check_finite(variance, "variance, in float32,")
    if not (variance > 0).all():
        raise ValueError("variance must be positive everywhere: give it a floor")
    return variance


def as_filled(value: Any, name: str, shape: tuple[int | str, ...]) -> Tensor:
    tensor = as_floats(value, name, shape)
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
    return tensor


def in_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Splits the rows so that an operator is soon done with each piece, since Ctrl-C cannot stop one."""
    if not tensor.is_cpu or tensor.numel() <= _PIECE_ELEMENTS:
        return (tensor,)
    return tensor.split(max(1, _PIECE_ELEMENTS // tensor[0].numel()))


def check_finite(tensor: Tensor, name: str, first_row: int = 0) -> None:
    # One quick pass, which fails only for such a value or for a sum that overflows.
    if tensor.numel() == 0 or all(piece.sum().isfinite() for piece in in_pieces(tensor)):
        return
    rows = tensor.view(len(tensor), -1)
    bad = ~(rows.amin(1).isfinite() & rows.amax(1).isfinite())
    if bad.any():
        raise ValueError(f"{name} has a NaN or an infinity in row {first_row + int(bad.nonzero()[0])}")


def as_classes(value: Any, count: int, device: torch.device) -> Tensor:
    classes = as_dense_tensor(value, "classes")
    if classes.dtype is not torch.int64:
        if classes.numel() and classes.dtype not in _INTEGER_DTYPES:
            raise TypeError(f"classes must be integers, not {classes.dtype}")
        classes = classes.long() if classes.numel() else classes.new_empty(classes.shape, dtype=torch.int64)
    if classes.shape != (count,):
        raise ValueError(f"classes must have shape ({count},), one for each sample, not {tuple(classes.shape)}")
    return (classes if classes.device == device else classes.to(device)).contiguous()


def as_indices(value: Any, name: str) -> Tensor:
    """Returns integers of any shape as one row of int64."""
    if str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name} must be integers, not a mask: pass numpy.flatnonzero(mask)")
    indices = as_dense_tensor(value, name)
    if indices.numel() and indices.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} must be integers, not {indices.dtype}")
    return indices.long().flatten()


def _check_shape(tensor: Tensor, name: str, shape: tuple[int | str, ...]) -> None:
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(isinstance(wanted, int) and wanted != size for wanted, size in sizes):
        advice = ": for a single row x, pass x[None]" * (shape[:1] == ("N",) and tensor.shape == shape[1:])
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(tensor.shape)}{advice}")
