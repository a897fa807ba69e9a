"""Fits multinomial logistic regression: the mean cross-entropy of N rows, plus |W|² / (2·cost·N).

The cost is scikit-learn's C. `fit_linear` fits one head, and `fit_logistic` fits many probes and costs at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trajkern.core.linalg import leading_subspace
from trajkern.core.progress import progress_bar
from trajkern.probes.lbfgs import minimise, minimise_with_autograd
from trajkern.probes.many_classes import fit_many_classes

_TOLERANCE = 1e-4
_MAX_STEPS = 300
_MAX_HEAD_STEPS = 200
_MANY_CLASSES = 1000
_MANY_LOGITS = 50_000_000
_LEADING_DIRECTIONS = 96
_PARAMETERS_PER_BATCH = 1 << 20
"""A larger batch would push the optimiser's history out of the processor's caches."""


class Design:
    """Holds the design matrix of one input: its (N, D) rows, standardised, with a column of ones for the bias."""

    def __init__(self, rows: Tensor) -> None:
        variance, centre = torch.var_mean(rows.double(), dim=0, correction=0)
        # The second term keeps a channel that is all but dead from being blown up to full size.
        spread = (variance + 0.1 * variance.mean()).sqrt()
        self._centre, self._spread = centre, spread.where(spread > 0, 1)
        standard = ((rows - self._centre) / self._spread).float()
        self.rows = torch.cat([standard, standard.new_ones(len(rows), 1)], 1)
        self.moments, directions = _leading_components(standard)
        self.directions = torch.cat([directions, directions.new_zeros(1, directions.shape[1])])

    def raw(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Converts (C, D + 1) weights on the standardised rows to (W, b) for the rows as they were given."""
        weights = weights.double() - weights.double().mean(0)  # ViM's pseudo-inverse needs rows that sum to 0
        weight = (weights[:, :-1] / self._spread).float()
        return weight, (weights[:, -1] - weight.double() @ self._centre).float()


class Regression(NamedTuple):
    """Asks for one fit of a design for each of `costs`, which are scikit-learn's C."""

    design: Design
    costs: Sequence[float]
    start: Tensor | None = None
    row_weights: Tensor | None = None


def fit_logistic(regressions: Sequence[Regression], columns: Tensor, class_count: int) -> list[Tensor]:
    """Returns the (costs, C, D + 1) weights of each regression, fitted on the first `len(columns)` of its rows."""
    results: dict[int, Tensor] = {}
    for numbers in _batches(regressions, class_count):
        batch = [regressions[number] for number in numbers]
        width = batch[0].design.rows.shape[1]
        zeros = batch[0].design.rows.new_zeros(class_count, width)
        starts = [(zeros if each.start is None else each.start).flatten() for each in batch for _ in each.costs]
        weights = minimise(_Losses(batch, columns, class_count), torch.stack(starts), _TOLERANCE, _MAX_STEPS)
        parts = weights.view(-1, class_count, width).split([len(each.costs) for each in batch])
        results.update(zip(numbers, parts, strict=True))
    return [results[number] for number in range(len(regressions))]


def fit_linear(features: Tensor, columns: Tensor, class_count: int, progress: bool) -> tuple[Tensor, Tensor]:
    """Returns the (W, b) of one regression on raw features, as a scorer's head. Gradients must be enabled.

    The cost is 1, on features that are centred and scaled as a whole to unit variance. With over 1,000 classes and
    over 50 million logits, `fit_many_classes` takes a fixed number of passes instead of reaching the minimum.
    """
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - centre) / spread
    is_large = class_count > _MANY_CLASSES and len(inputs) * class_count > _MANY_LOGITS
    with progress_bar("Fitting the head", " steps", progress) as bar:
        weight, bias = (fit_many_classes if is_large else _fit_by_lbfgs)(inputs, columns, class_count, bar.update)
    # The rows sum to 0 but for rounding, which ViM's pseudo-inverse would amplify.
    raw_weight = (weight - weight.mean(0)) / spread
    return raw_weight, bias - bias.mean() - raw_weight @ centre


def _fit_by_lbfgs(
    inputs: Tensor, columns: Tensor, class_count: int, on_step: Callable[[], object]
) -> tuple[Tensor, Tensor]:
    """Runs torch's L-BFGS, not the batched one, which would stop at another point and so change the scores."""
    weight = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(class_count, requires_grad=True)

    def loss() -> Tensor:
        on_step()
        return cross_entropy(linear(inputs, weight, bias), columns) + weight.square().sum() / (2 * len(inputs))

    minimise_with_autograd(loss, [weight, bias], max_iter=_MAX_HEAD_STEPS, tolerance_grad=1e-4, history_size=10)
    return weight.detach(), bias.detach()


def _batches(regressions: Sequence[Regression], class_count: int) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for number, each in enumerate(regressions):
        by_shape[each.design.rows.shape[1], len(each.costs)].append(number)
    for (width, costs), numbers in by_shape.items():
        size = max(1, _PARAMETERS_PER_BATCH // (width * costs * class_count))
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


class _Losses:
    """Computes the objectives of a batch of regressions. One matrix product serves all the costs of a design."""

    def __init__(self, regressions: Sequence[Regression], columns: Tensor, class_count: int) -> None:
        self._regressions, self._columns, self._class_count = regressions, columns, class_count
        costs = [cost for each in regressions for cost in each.costs]
        self._penalties = 1 / (len(columns) * regressions[0].design.rows.new_tensor(costs))
        self._owners = torch.tensor([number for number, each in enumerate(regressions) for _ in each.costs])
        self._curvatures = self._penalties.new_empty(len(costs), 1, 1)

    def evaluate(self, points: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        count, weights = len(self._columns), points.view(len(points), self._class_count, -1)
        gradients = weights * self._penalties[active, None, None]
        gradients[:, :, -1] = 0
        values = torch.linalg.vecdot(gradients.flatten(1), points) / 2
        for regression, own in self._active_slices(active):
            rows = regression.design.rows[:count]
            logits = (weights[own].flatten(0, 1) @ rows.T).view(-1, self._class_count, count)
            truth = self._columns.expand(len(logits), 1, count)
            logits -= logits.amax(1, keepdim=True)
            true_logits = logits.gather(1, truth)
            totals = logits.clamp_min_(-40).exp_().sum(1, keepdim=True)  # the clamp avoids slow subnormal numbers
            shares = rows.new_ones(count) if regression.row_weights is None else regression.row_weights[:count]
            shares = shares / count
            values[own] += (totals.log() - true_logits)[:, 0] @ shares
            self._curvatures[active[own]] = (1 + 1e-4 - 1 / totals).mean(2, keepdim=True) / self._class_count
            errors = logits.mul_(shares / totals).scatter_add_(1, truth, -shares.expand_as(truth))
            gradients[own].flatten(0, 1).addmm_(errors.flatten(0, 1), rows)
        return values, gradients.flatten(1)

    def precondition(self, vectors: Tensor, active: Tensor) -> Tensor:
        """Divides by a rough Hessian, which is a mean curvature times the rows' second moments, plus the penalty."""
        vectors = vectors.view(len(vectors), self._class_count, -1)
        results = torch.empty_like(vectors)
        for (design, *_), own in self._active_slices(active):
            curvatures = self._curvatures[active[own]]
            gains = 1 / (curvatures * design.moments + self._penalties[active[own], None, None])
            rest = gains[:, :, -1:]
            leading = (vectors[own] @ design.directions * (gains - rest)) @ design.directions.T
            torch.addcmul(leading, vectors[own], rest, out=results[own])
            results[own, :, -1:] = vectors[own, :, -1:] / curvatures  # the bias has no penalty
        return results.flatten(1)

    def _active_slices(self, active: Tensor) -> Iterator[tuple[Regression, slice]]:
        owners, counts = self._owners[active.cpu()].unique_consecutive(return_counts=True)
        for owner, count, end in zip(owners.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
            yield self._regressions[owner], slice(end - count, end)


def _leading_components(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the largest second moments of the rows in descending order, and their directions."""
    count = min(_LEADING_DIRECTIONS, *rows.shape)
    basis = leading_subspace(rows, count, 2, torch.Generator().manual_seed(0))
    projected = (rows @ basis).double()
    moments, rotation = torch.linalg.eigh(projected.T @ projected / len(rows))
    return moments.flip(0).clamp_min(0).float(), basis @ rotation.flip(1).float()
