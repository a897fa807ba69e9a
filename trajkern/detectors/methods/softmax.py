"""Computes softmax quantities that keep confident rows apart. In float32, p rounds to 1 from a logit margin of 17."""

import math

from torch import Tensor

from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.framework import Detector, Fitting

LEAST_LOG = -60
"""Smaller probabilities add nothing, and as denormal numbers they would be slow."""


class ComparesClasses(Detector):
    """This base refuses a single logit, for detectors that would then give every input the same score."""

    def start(self, fitting: Fitting) -> None:
        head = fitting.head
        (columns,) = fitting.layout["logits"] if head is None or "logits" in self.inputs else head[1].shape
        if columns < 2:
            raise TooLittleDataError(
                f"{self.name} needs two logits or more. For a binary model's one logit z, pass the two logits (0, z), "
                "or give Scorer labels, so that it fits a head"
            )


def log_odds_against(logits: Tensor) -> Tensor:
    """Returns log((1 − p) / p) for the largest probability p, computed from the other classes' share."""
    top, winner = logits.max(1, keepdim=True)
    return (logits - top).scatter(1, winner, -math.inf).logsumexp(1)


def max_softmax(logits: Tensor, temperature: float = 1) -> Tensor:
    """Returns each row's largest softmax probability, in float64."""
    shares = _shares(logits if temperature == 1 else logits / temperature)[1]
    # The winners' shares are exactly 1, and are summed apart, so that they do not swallow the others.
    total, others = shares.sum(1), shares.frac_().sum(1)
    return ((total - others).round().double() + others).reciprocal()


def energy(logits: Tensor) -> Tensor:
    """Returns log Σ exp of each row."""
    top, shares = _shares(logits)
    return top + shares.sum(1).log()


def _shares(logits: Tensor) -> tuple[Tensor, Tensor]:
    top = logits.amax(1)
    return top, (logits - top[:, None]).clamp_min_(LEAST_LOG).exp_()


def best_known(logits: Tensor, known: Tensor) -> Tensor:
    """Returns the predicted class, among those that had training rows."""
    return logits.where(known, -math.inf).argmax(1)
