"""Turns blocks' states into the path that `LinearSurprise` reads."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from trajkern.ops import backend


def fold_roots(states: Sequence[Tensor], width: int) -> Tensor:
    """Puts the signed square roots of each block's state side by side, at unit length and at most `width` wide.

    A state x becomes sign(x)·√|x| / √Σ|x|. If it is wider than `width`, the columns that are equal modulo `width` are
    then added up. A zero state stays zero, and one with a NaN or an infinity becomes all NaN.

    Args:
        states: An (N, d_l) tensor for each block, all on one device.
        width: The most columns that a block keeps.

    Returns:
        The float32 (N, Σ min(d_l, width)) path, which has no gradient.

    Raises:
        ValueError: If there is no state, the states are not matrices with the same rows, or `width` is under 1.

    Example:
        >>> fold_roots([torch.tensor([[9.0, -16.0]]), torch.tensor([[1.0, 1.0, 1.0, -1.0]])], 2)
        tensor([[ 0.6000, -0.8000,  1.0000,  0.0000]])
    """
    if not is_compiling() and len(states) and states[0].is_cpu and (native := _native(os.getenv(backend.VARIABLE))):
        try:
            arrays = tuple(map(Tensor.numpy, states))
        except (RuntimeError, TypeError):  # such as bfloat16, or a gradient; asking each state first takes as long
            return _in_torch(states, width)
        if (path := native(arrays, width, torch.get_num_threads())) is not None:
            return torch.from_numpy(path)
    return _in_torch(states, width)


@cache
def _native(setting: str | None) -> Callable[..., np.ndarray | None] | None:
    """Returns the CPU kernel, if there is one. `setting` is only the key, as choosing takes longer than a call."""
    if not (target := backend.cpu_target()):
        return None
    from trajkern.ops import _cpu

    return partial(_cpu.fold_roots, target)


def _in_torch(states: Sequence[Tensor], width: int) -> Tensor:
    if width < 1:
        raise ValueError(f"width must be at least 1, not {width}")
    if len(states) == 0 or any(x.ndim != 2 or x.shape[0] != states[0].shape[0] or not x.shape[1] for x in states):
        shapes = [tuple(x.shape) for x in states]
        raise ValueError(f"a path needs at least one state, each of shape (N, D) with the same N, not {shapes}")
    parts = []
    for columns, run in groupby(states, key=lambda state: state.shape[1]):
        x = torch.stack(list(run), 1).detach()
        x = x if x.dtype is torch.float64 else x.float()
        sizes, tiny = x.abs(), torch.finfo(x.dtype).tiny
        sizes = sizes / sizes.amax(2, keepdim=True).clamp_min(tiny)  # so that the sum cannot overflow
        roots = (sizes / sizes.sum(2, keepdim=True).clamp_min(tiny)).sqrt() * x.sign()
        if columns > width:
            roots = pad(roots, (0, -columns % width)) if columns % width else roots
            roots = roots.unflatten(2, (roots.shape[2] // width, width)).sum(2)
        parts.append(roots.flatten(1).float())
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
