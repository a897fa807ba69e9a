"""Fits a head where the logits of all rows are too many to hold, or to compute hundreds of times."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajkern.detectors.statistics.moments import ClassMoments, sum_by_class
from trajkern.probes.discriminant import fit_discriminant

_EPOCHS = 4
_BATCH_ROWS = 256
_MOMENT_ROWS = 4096
_FIRST_RATE = 2.0
"""This is divided by a row's squared length, half of which bounds the curvature of that row's loss."""


@torch.no_grad()
def fit_many_classes(
    inputs: Tensor, columns: Tensor, class_count: int, on_step: Callable[[], object]
) -> tuple[Tensor, Tensor]:
    """Returns (W, b) for centred inputs of unit variance, in time and memory that are linear in rows and classes.

    It starts from the linear discriminant, and runs a few epochs of stochastic gradient descent on the logistic loss
    at a cost of 1. With a few rows to a class that start is about as accurate as the loss's minimum, and the descent
    corrects it where the classes are not Gaussians of one shape.
    """
    weights = _start(inputs, columns, class_count)
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(len(inputs), generator=generator, device="cpu") for _ in range(_EPOCHS))
    batches = [batch for order in orders for batch in order.to(inputs.device).split(_BATCH_ROWS)]
    width, scratch = weights.shape[1], weights.new_empty(_BATCH_ROWS, class_count)
    for number, batch in enumerate(batches):
        rate = _FIRST_RATE / width * (1 - number / len(batches))
        rows, truth = pad(inputs[batch], (0, 1), value=1), columns[batch, None]
        # An unusually long row counts for less, or its step would overshoot.
        shares = (width / rows.square().sum(1, keepdim=True)).clamp_max(1)
        logits = torch.mm(rows, weights.T, out=scratch[: len(rows)])
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(-40).exp_()  # the clamp avoids subnormal numbers
        totals = odds.sum(1, keepdim=True)
        misses = shares * (1 - odds.gather(1, truth) / totals)
        gradient = odds.scatter_add_(1, truth, -totals).T @ (rows * (shares / totals))
        # A class that many rows pull on takes their mean step. This is the sum of |p − y| over the batch.
        pulls = sum_by_class(gradient[:, -1:].clone(), truth[:, 0], 2 * misses).clamp_min_(1)
        weights[:, :-1] *= 1 - rate * len(rows) / len(inputs)
        weights.addcdiv_(gradient, pulls, value=-rate)
        on_step()
    return weights[:, :-1], weights[:, -1]


def _start(inputs: Tensor, columns: Tensor, class_count: int) -> Tensor:
    """Returns the discriminant as (C, D + 1) weights, with the bias last."""
    moments = ClassMoments(inputs.shape[1], inputs.device)
    for rows, classes in zip(inputs.split(_MOMENT_ROWS), columns.split(_MOMENT_ROWS), strict=True):
        moments.add(rows, classes)
    weight, bias = fit_discriminant(moments)
    absent = class_count - len(bias)
    bias = pad(bias, (0, absent), value=float(bias.mean()) - math.log1p(len(inputs)))
    return torch.cat([pad(weight, (0, 0, 0, absent)), bias[:, None]], 1).to(inputs)
