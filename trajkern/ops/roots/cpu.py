"""Packs `fold_roots` for the CPU kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu


def pack(target: str) -> Callable[..., Any]:
    def fold(states: Sequence[Tensor], width: int) -> Tensor | None:
        try:
            arrays = tuple(map(Tensor.numpy, states))
        except (RuntimeError, TypeError):  # such as bfloat16, or a gradient; asking each state first takes as long
            return None
        path = _cpu.fold_roots(target, arrays, width, get_num_threads())
        return None if path is None else from_numpy(path)

    return fold
