"""Temperature scaling calibrates the softmax on held-out labels."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import check_positive, warn_small_data
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Fitting, register, stored
from trajkern.detectors.methods.softmax import ComparesClasses, max_softmax

_ROWS_PER_PASS = 512
_MAX_STEPS = 60
_TOLERANCE = 1e-5


@register("tempscale")
class TemperatureScaling(ComparesClasses):
    """Scores the largest softmax probability, at the temperature that fits the labels of `val` best.

    Args:
        temperature: A fixed temperature. None means the one that minimises the cross-entropy on `val`.
    """

    temperature: float | None = None

    fitted_temperature: float = stored()

    def check_settings(self) -> None:
        if self.temperature is not None:
            check_positive("temperature", self.temperature)

    def requirements(self) -> set[str]:
        return {"logits"} if self.temperature else {"logits", "val", "val_labels"}

    def finish(self, fitting: Fitting) -> None:
        if self.temperature:
            self.fitted_temperature = self.temperature
            return
        logits = fitting.val.logits
        labels = fitting.val.label_columns(logits.shape[1], allow_unknown=True)
        if not (known := labels >= 0).any():
            raise MissingInputError("tempscale needs val rows of the classes in train, but there is none")
        self.fitted_temperature = _best_temperature(logits[known], labels[known])

    def evaluate(self, batch: Batch) -> Tensor:
        return max_softmax(batch.logits, self.fitted_temperature)


def _best_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimises the loss, which is convex in 1/T, by Newton's method kept inside a bracket."""
    truth = logits.gather(1, labels[:, None])
    all_right = bool((logits.amax(1, keepdim=True) == truth).all())
    if all_right or logits.mean() >= truth.mean():
        cause = "every val row is classified correctly" if all_right else "the logits are no better than chance on val"
        warn_small_data(f"no temperature is best, as {cause}; it stays 1")
        return 1.0
    low, inverse, high = 0.0, 1.0, math.inf
    for _ in range(_MAX_STEPS):
        slope, curvature = _derivatives(logits, truth, inverse)
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = slope / curvature if curvature > 0 else math.inf
        if abs(step) < _TOLERANCE * inverse:
            return 1 / (inverse - step)
        inside = low < inverse - step < min(high, 4 * inverse)
        inverse = inverse - step if inside else min((low + high) / 2, 4 * inverse)
    return 1 / inverse


def _derivatives(logits: Tensor, truth: Tensor, inverse: float) -> list[float]:
    """Returns the summed loss's two derivatives by 1/T: the mean and variance of z − z_label under the softmax."""
    total = logits.new_zeros(2, dtype=torch.float64)
    for chunk, true_chunk in zip(logits.split(_ROWS_PER_PASS), truth.split(_ROWS_PER_PASS), strict=True):
        gaps = chunk - true_chunk
        weighted = (inverse * gaps).softmax(1).mul_(gaps)
        mean = weighted.sum(1).double()
        total += torch.stack([mean.sum(), (weighted.mul_(gaps).sum(1) - mean.square()).sum()])
    return total.tolist()
