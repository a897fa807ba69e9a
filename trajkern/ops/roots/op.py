"""The `fold_roots` function."""

import os
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops import backend
from trajkern.ops.roots import twin

backend.OPS.append("roots")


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

    Examples:
        >>> fold_roots([torch.tensor([[9.0, -16.0]]), torch.tensor([[1.0, 1.0, 1.0, -1.0]])], 2)
        tensor([[ 0.6000, -0.8000,  1.0000,  0.0000]])
    """
    if len(states) and not is_compiling():
        path = _kernel(states[0].device, os.getenv(backend.VARIABLE))(states, width)
        if path is not None:
            return path
    return twin.fold(states, width)


@cache
def _kernel(device: torch.device, setting: str | None) -> backend.Kernel:
    """Returns a function that gives None for states that it cannot read. `setting` is only the cache's key."""
    return backend.pack("roots", {}, device)
