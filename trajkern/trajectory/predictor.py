"""Trains the one MLP that predicts each residual state from the one before it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, mse_loss

from trajkern.ops import Surprise
from trajkern.progress import progress_bar

_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 1e-2
_ROWS_PER_PASS = 256


class _Predictor(NamedTuple):
    depth: Tensor
    w1: Tensor
    b1: Tensor
    w2: Tensor
    b2: Tensor

    def __call__(self, residuals: Tensor) -> Tensor:
        return linear(gelu(linear(residuals[:, :-1] + self.depth, self.w1, self.b1)), self.w2, self.b2)


def fit_surprise(
    paths: Tensor, classes: Tensor, routes: Tensor, *, hidden: int, epochs: int, seed: int, progress: bool
) -> tuple[Tensor, Surprise]:
    """Fit to paths (N, L, D) around their class routes (C, L, D). Gradients must be enabled.

    Returns the (L, 1) scale that brings each layer's residuals to unit RMS, and the op for paths times that scale.
    """
    residuals = paths - routes[classes]
    rms = torch.linalg.vector_norm(residuals, dim=2).square().mean(0).div(paths.shape[2]).sqrt()
    scale = rms.where(rms > 0, 1).reciprocal()[:, None]
    residuals *= scale
    predictor = _train(residuals, hidden, epochs, seed, progress)
    return scale, Surprise(routes * scale, *predictor, _error_variance(predictor, residuals))


def _train(residuals: Tensor, hidden: int, epochs: int, seed: int, progress: bool) -> _Predictor:
    count, layers, width = residuals.shape
    generator = torch.Generator().manual_seed(seed)

    def initial(*shape: int, std: float = 0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32) * std
        return values.to(residuals.device).requires_grad_()

    predictor = _Predictor(
        depth=initial(layers - 1, width, std=0.02),
        w1=initial(hidden, width, std=(3 * width) ** -0.5),
        b1=initial(hidden),
        w2=initial(width, hidden, std=(3 * hidden) ** -0.5),
        b2=initial(width),
    )
    batch_size = min(64, max(16, count // 16))  # small data still gets enough steps
    optimiser = torch.optim.AdamW(predictor, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * math.ceil(count / batch_size))
    for _ in progress_bar("Fitting the trajectory", "epoch", progress, range(epochs)):
        for rows in torch.randperm(count, generator=generator).to(residuals.device).split(batch_size):
            batch = residuals[rows]
            optimiser.zero_grad()
            mse_loss(predictor(batch), batch[:, 1:]).backward()
            optimiser.step()
            schedule.step()
    return _Predictor(*(parameter.detach() for parameter in predictor))


def _error_variance(predictor: _Predictor, residuals: Tensor) -> Tensor:
    """The mean squared error of each transition and channel, floored so that no one channel swamps the sum."""
    variance = torch.zeros_like(residuals[0, 1:])
    for part in residuals.split(_ROWS_PER_PASS):
        variance += (part[:, 1:] - predictor(part)).square().sum(0) / len(residuals)
    mean, median = variance.mean(1, keepdim=True), variance.median(1, keepdim=True).values
    floored = variance.maximum(torch.maximum(1e-3 * mean, 0.1 * median))
    # A channel that never moved gives no evidence about its scale, so it counts as an average one.
    silent = torch.linalg.vector_norm(residuals[:, 1:], ord=math.inf, dim=0) == 0
    return floored.where(~silent, mean).clamp_min(1e-12)
