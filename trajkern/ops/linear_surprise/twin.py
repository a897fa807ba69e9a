"""Linear surprise in plain torch: one formula, which runs in float64 and is exported in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.ops.linear_surprise.layout import matrices_in
from trajkern.ops.precision import wide
from trajkern.ops.streams import reading
from trajkern.ops.surprise.twin import for_any_classes


def pack_for_export(routes: Tensor, weights: Tensor, variance: Tensor, widths: Tensor) -> Callable[..., Any]:
    """Returns the bare formula, which computes in the weights' dtype."""
    sizes = widths.tolist()
    steps = list(zip(matrices_in(weights, widths), variance.split(sizes[1:]), strict=True))

    def terms(paths: Tensor, classes: Tensor) -> Tensor:
        r = (paths.to(weights.dtype) - routes[classes].to(weights.dtype)).split(sizes, 1)
        sums = [
            ((r[i + 1] - linear(r[i], matrix)).square() / spread).sum(1) for i, (matrix, spread) in enumerate(steps)
        ]
        return torch.stack(sums, 1).float()

    return terms


def pack(routes: Tensor, weights: Tensor, variance: Tensor, widths: Tensor) -> Callable[..., Any]:
    weights, variance = wide(weights), wide(variance)
    terms = pack_for_export(routes, weights, variance, widths)
    return reading(for_any_classes(terms, routes), routes, weights, variance)
