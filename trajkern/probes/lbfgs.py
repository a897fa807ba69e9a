"""Minimises by L-BFGS, either a batch of independent convex problems or a single loss under autograd."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

_HISTORY = 6
_SUFFICIENT_DECREASE = 1e-4
_BACKTRACK = 0.3
_SMALL_VALUE = 0.05
"""When a problem's value is below this, its tolerance shrinks with the value."""


class Objectives(Protocol):
    """Describes a batch of problems. Row i of each argument belongs to problem `active[i]`, and `active` ascends."""

    def evaluate(self, points: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the problems' values, which must be positive, and their gradients."""

    def precondition(self, vectors: Tensor, active: Tensor) -> Tensor:
        """Multiplies the vectors by an estimate of the inverse Hessian."""


def minimise(objectives: Objectives, start: Tensor, tolerance: float, max_steps: int) -> Tensor:
    """Returns the minima of P problems, starting from the (P, n) points `start`.

    Each problem has its own step, and ends when a step promises to gain less than `tolerance`. There is no inner line
    search, which would make the batch wait: a refused step is tried shorter in the next round.
    """
    result, active = start.clone(), torch.arange(len(start), device=start.device)
    point, length = start, start.new_ones(len(start), 1)
    value, gradient = objectives.evaluate(point, active)
    history: deque[tuple[Tensor, ...]] = deque(maxlen=_HISTORY)
    scale = torch.ones_like(length)
    for _ in range(max_steps):
        step = _direction(objectives, gradient, history, scale, active).mul_(length)
        slope = _dot(gradient, step)
        enough = tolerance * (value / _SMALL_VALUE).clamp_max(1) * length[:, 0].sqrt()
        if not (going := -slope[:, 0] > enough).all():
            result[active] = point
            if not going.any():
                return result
            active, point, value, gradient, length, scale, step, slope = (
                part[going] for part in (active, point, value, gradient, length, scale, step, slope)
            )
            history = deque((tuple(part[going] for part in entry) for entry in history), _HISTORY)

        new_value, new_gradient = objectives.evaluate(point + step, active)
        accepted = (new_value - value)[:, None] <= _SUFFICIENT_DECREASE * slope
        change = new_gradient - gradient
        curvature = _dot(step, change)  # a refused step still tells the curvature along it
        informative = curvature > 0
        history.append((step, change, curvature.reciprocal().where(informative, 0)))
        scale = (curvature / _dot(change, objectives.precondition(change, active))).where(informative, scale)
        point = torch.addcmul(point, step, accepted.to(step.dtype))
        value, gradient = new_value.where(accepted[:, 0], value), new_gradient.where(accepted, gradient)
        length = (_BACKTRACK * length).where(~accepted, 1)
    result[active] = point
    return result


def minimise_with_autograd(loss: Callable[[], Tensor], parameters: list[Tensor], **options: Any) -> None:
    """Minimises a single loss in place with `torch.optim.LBFGS`, which takes the `options`."""
    optimiser = torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe", **options)

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimiser.step(evaluate)


def _direction(
    objectives: Objectives, gradient: Tensor, history: deque[tuple[Tensor, ...]], scale: Tensor, active: Tensor
) -> Tensor:
    """Returns the search direction, by the two-loop recursion."""
    direction, amounts = -gradient, []
    for step, change, inverse_curvature in reversed(history):
        amounts.append(inverse_curvature * _dot(step, direction))
        direction.addcmul_(change, amounts[-1], value=-1)
    direction = objectives.precondition(direction, active).mul_(scale)
    for step, change, inverse_curvature in history:
        direction.addcmul_(step, amounts.pop() - inverse_curvature * _dot(change, direction))
    return direction


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)[:, None]
