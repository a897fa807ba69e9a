"""Packs `fold_roots` for the CUDA kernel."""

from collections.abc import Callable, Sequence

from torch import Tensor, float32

from trajkern.ops import _cuda, cuda
from trajkern.ops.self_check import WIDTH, SelfCheck

_MOST_COLUMNS = 1 << 30


def fold(states: Sequence[Tensor], width: int) -> Tensor | None:
    rows, device, path_width = states[0].shape[:1], states[0].device, 0
    described: list[int] = []
    for state in states:
        shape, strides = state.shape, state.stride()
        if len(shape) != 2 or shape[:1] != rows or not 0 < shape[1] <= _MOST_COLUMNS or width < 1:
            return None
        if strides[1] != 1 or state.dtype is not float32 or state.device != device or state.is_neg():
            return None
        described += state.data_ptr(), strides[0], shape[1], min(shape[1], width)
        path_width += described[-1]
    path, index = cuda.empty(*rows, path_width, dtype=float32, device=device), cuda.device_index(states[0])
    _cuda.fold_roots(index, rows[0], path.data_ptr(), cuda.current_stream(index), *described)
    return path


def pack() -> Callable[..., Tensor | None]:
    return fold


def self_check(check: SelfCheck) -> None:
    check.pack()
    # The states are positive, so that no folded sum cancels.
    check.compare([check.draw(4, WIDTH).abs(), check.draw(4, 24).abs()], 300)
