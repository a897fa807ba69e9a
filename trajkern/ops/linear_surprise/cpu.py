"""Packs `LinearSurprise` for the CPU kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu


def pack(target: str, routes: Tensor, weights: Tensor, variance: Tensor, widths: Tensor) -> Callable[..., Any]:
    scale = variance.double().rsqrt().float()
    native = _cpu.LinearSurprise(target, *(part.numpy() for part in (routes, weights, scale, widths)))
    return lambda paths, classes: from_numpy(native.run(paths.numpy(), classes.numpy(), get_num_threads()))
