"""Torch twins with no branch on the data, so that they trace into one graph for any batch size.

They keep float32, which every runtime has, and so are less exact than the kernels for nearly equal rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from trajkern.ops.base import Op
from trajkern.ops.folding import first_bias_and_scale


class _Knn:
    def __init__(self, rows: Tensor) -> None:
        self._centre = rows.mean(0)
        self._rows = rows - self._centre
        self._norms = self._rows.square().sum(1)

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        queries = queries - self._centre
        distances, indices = linear(-2 * queries, self._rows, self._norms).topk(k, largest=False)
        return (distances + queries.square().sum(1, keepdim=True)).relu(), indices

    def kth_distance(self, queries: Tensor, k: int) -> Tensor:
        return self.topk(queries, k)[0][:, -1]


class _Mahalanobis:
    def __init__(
        self, means: Tensor, factor: Tensor, background_mean: Any = None, background_factor: Any = None
    ) -> None:
        self._centre = (means.mean(0) if background_mean is None else background_mean).to(factor.dtype)
        self._factor, self._background_factor = factor, background_factor
        self._means = linear(means.double() - self._centre, factor.double()).to(factor.dtype)
        self._norms = self._means.square().sum(1)

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        whitened = self._whiten(x, self._factor)
        classes = linear(-2 * whitened, self._means, self._norms).argmin(1)
        return (whitened - self._means[classes]).square().sum(1).float(), classes

    def nearest_and_background(self, x: Tensor) -> tuple[Tensor, ...]:
        return *self.nearest(x), self._whiten(x, self._background_factor).square().sum(1).float()

    def _whiten(self, x: Tensor, factor: Tensor) -> Tensor:
        return linear((x - self._centre).to(factor.dtype), factor)


class _Surprise:
    def __init__(
        self, routes: Tensor, depth: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, variance: Tensor
    ) -> None:
        self._routes, self._w1, self._w2, self._b2 = routes.float(), w1, w2, b2
        self._bias1, self._scale = first_bias_and_scale(depth, w1, b1, variance)

    def __call__(self, states: Tensor, classes: Tensor) -> Tensor:
        residuals = states - self._routes[classes]
        predicted = linear(gelu(linear(residuals[:, :-1], self._w1) + self._bias1), self._w2, self._b2)
        return ((residuals[:, 1:] - predicted) * self._scale).square().sum(2)


def exportable(op: Op) -> Any:
    """A stand-in with `op`'s calls."""
    with torch.no_grad():
        return {"knn": _Knn, "mahalanobis": _Mahalanobis, "surprise": _Surprise}[op.kernel_name](**Op.state_dict(op))
