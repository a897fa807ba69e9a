"""Knows which operators make the host wait for a GPU, and counts, warns of or refuses each wait."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from stand_in.logs import Logs

_MODES = ("default", "warn", "error")
_mode = 0
_logs = Logs[str]()
_prohibitions: list[str] = []

# Their CUDA kernels read a result or a status back, though torch's tags do not say so.
_UNTAGGED = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_matrix_exp", "histc"}
_FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_INDEX_PUT = {"index_put", "index_put_", "_index_put_impl_"}


def set_sync_debug_mode(mode: int | str) -> None:
    global _mode
    _mode = _MODES.index(mode) if isinstance(mode, str) else mode


def get_sync_debug_mode() -> int:
    return _mode


def host_waits() -> AbstractContextManager[list[str]]:
    """Gives a list that gains the cause of each host wait inside the block, in any thread."""
    return _logs.listen()


@contextmanager
def forbidden(reason: str) -> Iterator[None]:
    _prohibitions.append(reason)
    try:
        yield
    finally:
        _prohibitions.remove(reason)


def are_watched() -> bool:
    return bool(_mode or _logs or _prohibitions)


def report(cause: str) -> None:
    _logs.add(cause)
    if _prohibitions:
        raise RuntimeError(f"CUDA error: {_prohibitions[-1]} ({cause})")
    message = f"called a synchronizing CUDA operation ({cause})"
    if _MODES[_mode] == "error":
        raise RuntimeError(message)
    if _MODES[_mode] == "warn":
        warnings.warn(message, stacklevel=2)


def operator_waits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value_is_on_gpu: bool) -> bool:
    """Whether the CUDA kernel of an ATen operator waits. The value is its last tensor argument."""
    name = operator.overloadpacket.__name__
    if name == "index":
        return any(map(_is_mask, args[1]))
    if name in _INDEX_PUT:
        indices = [index for index in args[1] if index is not None]
        host_number = args[2].ndim == 0 and not value_is_on_gpu
        if host_number and len(indices) == 1 and _is_mask(indices[0]) and not any(args[3:4]):
            return False  # torch turns it into masked_fill_
        return host_number or any(map(_is_mask, indices))
    if name in _FILLS:
        return value_is_on_gpu
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return name in _UNTAGGED or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        operator.tags
    )


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
