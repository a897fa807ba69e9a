"""Packs `Surprise` for the CPU kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.surprise.folding import first_bias_and_scale


def pack(
    target: str,
    routes: Tensor,
    depth: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    variance: Tensor,
    bfloat16: bool = False,
) -> Callable[..., Any]:
    bias1, scale = first_bias_and_scale(depth, w1, b1, variance)
    native = _cpu.Surprise(target, *(part.numpy() for part in (routes, w1, bias1, w2, b2, scale)), bfloat16)
    return lambda states, classes: from_numpy(native.run(states.numpy(), classes.numpy(), get_num_threads()))
