"""Keeps torch arithmetic accurate, whatever the caller's autocast and matmul settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from trajkern.core.forking import fork_safe_lock

_CHUNK_ELEMENTS = 1 << 22
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps") if torch.backends.mps.is_built() else ("cpu", "cuda")

# torch keeps the matmul mode per process, so the last thread to leave restores it.
_lock = fork_safe_lock()
_holders = 0
_restore = ExitStack()


def _force_ieee_matmul() -> None:
    cuda: Any = torch.backends.cuda.matmul
    onednn = getattr(torch.backends.mkldnn, "matmul", None)
    if onednn is None:  # before torch 2.9, one setting covers both
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        return
    modes = [(backend, backend.fp32_precision) for backend in (cuda, onednn)]
    if all(mode in ("none", "ieee") for _, mode in modes):
        return
    for backend, mode in modes:
        backend.fp32_precision = "none"
        inherited = backend.fp32_precision == mode
        backend.fp32_precision = mode
        _restore.callback(setattr, backend, "fp32_precision", "none" if inherited else mode)
    with suppress(RuntimeError):  # the older setting must agree if the caller used it, and raises if they did not
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    cuda.fp32_precision = onednn.fp32_precision = "ieee"


@contextmanager
def full_precision() -> Iterator[None]:
    """Returns a context in which float32 products are computed in float32, without autocast or TF32."""
    global _holders
    with ExitStack() as stack:
        for device_type in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        with _lock:
            if _holders == 0:
                _force_ieee_matmul()
            _holders += 1
        try:
            yield
        finally:
            with _lock:
                _holders -= 1
                if _holders == 0:
                    _restore.close()


def wide(tensor: Tensor) -> Tensor:
    """Returns the tensor in float64, which autocast and TF32 leave alone."""
    return tensor.double()


def in_chunks(tensor: Tensor, elements_per_row: int) -> tuple[Tensor, ...]:
    """Splits the rows so that float64 temporaries of `elements_per_row` for each stay small."""
    return tensor.split(max(1, _CHUNK_ELEMENTS // max(1, elements_per_row)))
