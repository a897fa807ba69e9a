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
    """This MLP has one hidden layer, which the steps of (N, steps, width) inputs share, and an embedding per step."""

    depth: Tensor
    w1: Tensor
    b1: Tensor
    w2: Tensor
    b2: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(gelu(linear(inputs + self.depth, self.w1, self.b1)), self.w2, self.b2)


def fit_mlp(inputs: Tensor, targets: Tensor, hidden: int, epochs: int, seed: int, progress: bool) -> Mlp:
    """Trains an `Mlp` to map (N, steps, width) inputs to their targets. Gradients must be enabled."""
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
    """Returns the (L, 1) factors that bring each layer of (N, L, D) residuals to unit RMS."""
    rms = torch.linalg.vector_norm(residuals, dim=2).square().mean(0).div(residuals.shape[2]).sqrt()
    return rms.where(rms > 0, 1).reciprocal()[:, None]


def fit_surprise(
    paths: Tensor, classes: Tensor, routes: Tensor, *, hidden: int, epochs: int, seed: int, progress: bool
) -> tuple[Tensor, Surprise]:
    """Trains the predictor of each path's offset from its class route. Gradients must be enabled.

    Args:
        paths: The (N, L, D) float32 paths of in-distribution inputs.
        classes: The (N,) number of each path's class.
        routes: The (C, L, D) mean path of each class.
        hidden: The width of the predictor's hidden layer.
        epochs: The number of passes over the paths.
        seed: The seed of the initial weights and of the order of the paths.
        progress: Whether a long fit shows a progress bar on a terminal.

    Returns:
        The (L, 1) scale that brings each layer's offsets to unit RMS, and the op that scores paths times that scale.

    Examples:
        >>> paths, classes = torch.randn(32, 3, 4), torch.zeros(32, dtype=torch.int64)
        >>> routes = paths.mean(0, keepdim=True)
        >>> scale, surprise = fit_surprise(paths, classes, routes, hidden=8, epochs=1, seed=0, progress=False)
        >>> surprise(paths * scale, classes).shape  # one term for each transition
        torch.Size([32, 2])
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
    """Lowers the squared error of `predictor(inputs)`, by changing `parameters` in place."""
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
    """Returns the mean squared error of each transition and channel, floored so that no channel dominates the sum."""
    variance = torch.zeros_like(residuals[0, 1:])
    for chunk in residuals.split(_ROWS_PER_PASS):
        variance += (chunk[:, 1:] - predictor(chunk[:, :-1])).square().sum(0) / len(residuals)
    # On a GPU, torch.use_deterministic_algorithms refuses a median along a dimension.
    mean, median = variance.mean(1, keepdim=True), torch.stack([row.median() for row in variance])[:, None]
    floored = variance.maximum(torch.maximum(1e-3 * mean, 0.1 * median))
    # A channel that never moved gives no evidence about its scale, so it counts as an average one.
    constant = torch.linalg.vector_norm(residuals[:, 1:], ord=math.inf, dim=0) == 0
    return floored.where(~constant, mean).clamp_min(1e-12)
