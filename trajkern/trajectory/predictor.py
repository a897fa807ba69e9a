"""Trains the one MLP that predicts each residual state from the one before it."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, mse_loss

from trajkern.core.progress import progress_bar
from trajkern.ops import Surprise

_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 1e-2
_ROWS_PER_PASS = 256


class Mlp(NamedTuple):
    """One hidden layer, shared by the steps of (N, steps, width) inputs, with an embedding for each step."""

    depth: Tensor
    w1: Tensor
    b1: Tensor
    w2: Tensor
    b2: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(gelu(linear(inputs + self.depth, self.w1, self.b1)), self.w2, self.b2)


def fit_mlp(inputs: Tensor, targets: Tensor, hidden: int, epochs: int, seed: int, progress: bool) -> Mlp:
    """Gradients must be enabled."""
    (_, steps, width), target_width = inputs.shape, targets.shape[2]
    generator = torch.Generator().manual_seed(seed)

    def initial(*shape: int, std: float = 0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32) * std
        return values.to(inputs.device).requires_grad_()

    mlp = Mlp(
        depth=initial(steps, width, std=0.02),
        w1=initial(hidden, width, std=(3 * width) ** -0.5),
        b1=initial(hidden),
        w2=initial(target_width, hidden, std=(3 * hidden) ** -0.5),
        b2=initial(target_width),
    )
    train(mlp.__call__, mlp, inputs, targets, epochs, generator, progress)
    return Mlp(*(parameter.detach() for parameter in mlp))


def unit_rms_scale(residuals: Tensor) -> Tensor:
    """The (L, 1) factors that bring each layer of (N, L, D) residuals to unit RMS."""
    rms = torch.linalg.vector_norm(residuals, dim=2).square().mean(0).div(residuals.shape[2]).sqrt()
    return rms.where(rms > 0, 1).reciprocal()[:, None]


def fit_surprise(
    paths: Tensor, classes: Tensor, routes: Tensor, *, hidden: int, epochs: int, seed: int, progress: bool
) -> tuple[Tensor, Surprise]:
    """Fit to paths (N, L, D) around their class routes (C, L, D). Gradients must be enabled.

    Returns the (L, 1) scale that brings each layer's residuals to unit RMS, and the op for paths times that scale.
    """
    residuals = paths - routes[classes]
    scale = unit_rms_scale(residuals)
    residuals *= scale
    predictor = fit_mlp(residuals[:, :-1], residuals[:, 1:], hidden, epochs, seed, progress)
    return scale, Surprise(routes * scale, *predictor, _error_variance(predictor, residuals))


def train(
    predictor: Callable[[Tensor], Tensor],
    parameters: Iterable[Tensor],
    inputs: Tensor,
    targets: Tensor,
    epochs: int,
    generator: torch.Generator,
    progress: bool,
) -> None:
    """Lower the squared error of `predictor(inputs)`, by changing `parameters` in place."""
    count = len(inputs)
    batch_size = min(64, max(16, count // 16))  # small data still gets enough steps
    optimiser = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * math.ceil(count / batch_size))
    for _ in progress_bar("Fitting the trajectory", "epoch", progress, range(epochs)):
        for rows in torch.randperm(count, generator=generator).to(inputs.device).split(batch_size):
            optimiser.zero_grad()
            mse_loss(predictor(inputs[rows]), targets[rows]).backward()
            optimiser.step()
            schedule.step()


def _error_variance(predictor: Mlp, residuals: Tensor) -> Tensor:
    """The mean squared error of each transition and channel, floored so that no one channel swamps the sum."""
    variance = torch.zeros_like(residuals[0, 1:])
    for part in residuals.split(_ROWS_PER_PASS):
        variance += (part[:, 1:] - predictor(part[:, :-1])).square().sum(0) / len(residuals)
    # On a GPU, torch.use_deterministic_algorithms refuses a median along a dimension.
    mean, median = variance.mean(1, keepdim=True), torch.stack([row.median() for row in variance])[:, None]
    floored = variance.maximum(torch.maximum(1e-3 * mean, 0.1 * median))
    # A channel that never moved gives no evidence about its scale, so it counts as an average one.
    silent = torch.linalg.vector_norm(residuals[:, 1:], ord=math.inf, dim=0) == 0
    return floored.where(~silent, mean).clamp_min(1e-12)
