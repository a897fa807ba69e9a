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
    """Returns the bare formula, in float32."""
    return _formula(routes, *_by_transition(weights, variance, widths))


def pack(routes: Tensor, weights: Tensor, variance: Tensor, widths: Tensor) -> Callable[..., Any]:
    matrices, variances = _by_transition(wide(weights), wide(variance), widths)
    return reading(for_any_classes(_formula(routes, matrices, variances), routes), routes, *matrices, *variances)


def _by_transition(weights: Tensor, variance: Tensor, widths: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns copies, so that each constant of an exported program has its own storage."""
    matrices = [matrix.clone() for matrix in matrices_in(weights, widths)]
    return matrices, [part.clone() for part in variance.split([len(matrix) for matrix in matrices])]


def _formula(routes: Tensor, matrices: list[Tensor], variances: list[Tensor]) -> Callable[..., Tensor]:
    widths, dtype = [matrices[0].shape[1], *map(len, matrices)], matrices[0].dtype

    def terms(paths: Tensor, classes: Tensor) -> Tensor:
        r = (paths.to(dtype) - routes[classes].to(dtype)).split(widths, 1)
        sums = [((r[i + 1] - linear(r[i], w)).square() / variances[i]).sum(1) for i, w in enumerate(matrices)]
        return torch.stack(sums, 1).float()

    return terms
