"""Surprise in plain torch: one formula, which runs in float64 and is exported in float32."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from trajkern.ops.precision import in_chunks, wide
from trajkern.ops.streams import reading


def pack_for_export(
    routes: Tensor, depth: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, variance: Tensor
) -> Callable[..., Any]:
    """Returns the bare formula, which computes in the predictor's dtype."""

    def terms(states: Tensor, classes: Tensor) -> Tensor:
        residuals = states.to(w1.dtype) - routes[classes].to(w1.dtype)
        predicted = linear(gelu(linear(residuals[:, :-1] + depth, w1, b1)), w2, b2)
        return ((residuals[:, 1:] - predicted).square() / variance).sum(2).float()

    return terms


def pack(routes: Tensor, **predictor: Tensor) -> Callable[..., Any]:
    predictor = {name: wide(tensor) for name, tensor in predictor.items()}
    return reading(for_any_classes(pack_for_export(routes, **predictor), routes), routes, *predictor.values())


def for_any_classes(terms: Callable[..., Tensor], routes: Tensor) -> Callable[..., Tensor]:
    """Returns `terms` in a form that works in chunks. A class with no route raises on the CPU, and is NaN elsewhere."""

    def run(states: Tensor, classes: Tensor) -> Tensor:
        known = (classes >= 0) & (classes < len(routes))
        if states.is_cpu and not known.all():
            row = int(known.logical_not().nonzero()[0])
            raise ValueError(f"class {int(classes[row])} in row {row} is out of range for {len(routes)} routes")
        size = routes[0].numel()
        parts = map(terms, in_chunks(states, size), in_chunks(classes.where(known, 0), size))
        return torch.cat(list(parts)).where(known[:, None], math.nan)

    return run
