"""Folds the roots in plain torch. It takes any dtype and layout, and names what is wrong with its arguments."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack() -> Callable[..., Tensor]:
    return fold


def fold(states: Sequence[Tensor], width: int) -> Tensor:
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
