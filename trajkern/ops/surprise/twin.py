"""Surprise in plain torch: one formula, which runs in float64 and is exported in float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from trajkern.ops.precision import in_chunks, wide
from trajkern.ops.streams import reading


def _terms(
    states: Tensor,
    classes: Tensor,
    routes: Tensor,
    depth: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    variance: Tensor,
) -> Tensor:
    residuals = states - routes[classes]
    predicted = linear(gelu(linear(residuals[:, :-1] + depth, w1, b1)), w2, b2)
    return ((residuals[:, 1:] - predicted).square() / variance).sum(2).float()


def pack(routes: Tensor, **predictor: Tensor) -> Callable[..., Any]:
    predictor = {name: wide(tensor) for name, tensor in predictor.items()}

    def run(states: Tensor, classes: Tensor) -> Tensor:
        known = (classes >= 0) & (classes < len(routes))
        if states.is_cpu and not known.all():
            row = int(known.logical_not().nonzero()[0])
            raise ValueError(f"class {int(classes[row])} in row {row} is out of range for {len(routes)} routes")
        size = routes[0].numel()
        chunks = zip(in_chunks(states, size), in_chunks(classes.where(known, 0), size), strict=True)
        terms = [_terms(wide(paths), labels, routes, **predictor) for paths, labels in chunks]
        return torch.cat(terms).where(known[:, None], math.nan)

    return reading(run, routes, *predictor.values())


def pack_for_export(routes: Tensor, **predictor: Tensor) -> Callable[..., Any]:
    return partial(_terms, routes=routes.float(), **predictor)
