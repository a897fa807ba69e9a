"""These detectors read only the logits, and fit nothing."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trajkern.core.checks import check_count, check_positive
from trajkern.detectors.framework import Batch, Detector, register
from trajkern.detectors.methods.softmax import ComparesClasses, energy, log_odds_against, max_softmax


@register("msp")
class MaxSoftmax(ComparesClasses):
    """Scores the largest softmax probability. It has no settings."""

    needs = ("logits",)

    def evaluate(self, batch: Batch) -> Tensor:
        return max_softmax(batch.logits)


@register("mls")
class MaxLogit(Detector):
    """Scores the largest logit. It has no settings."""

    needs = ("logits",)

    def evaluate(self, batch: Batch) -> Tensor:
        return batch.logits.amax(1)


@register("ebo")
class Energy(Detector):
    """Scores the energy T·log Σ exp(z / T) of the logits z.

    Args:
        temperature: The temperature T.
    """

    needs = ("logits",)

    temperature: float = 1.0

    def check_settings(self) -> None:
        check_positive("temperature", self.temperature)

    def evaluate(self, batch: Batch) -> Tensor:
        if self.temperature == 1:
            return energy(batch.logits)
        return self.temperature * energy(batch.logits / self.temperature)


@register("gen")
class GeneralisedEntropy(ComparesClasses):
    """Scores minus the generalised entropy Σ (q·(1 − q))^γ of the largest softmax probabilities q.

    Args:
        gamma: The exponent γ.
        top_m: How many of the largest probabilities count.
    """

    needs = ("logits",)
    grid = {"gamma": (0.01, 0.1, 0.5, 1, 2, 5, 10), "top_m": (10, 50, 100, 200, 500, 1000)}

    gamma: float = 0.1
    top_m: int = 100

    def check_settings(self) -> None:
        check_positive("gamma", self.gamma)
        check_count("top_m", self.top_m)

    def evaluate(self, batch: Batch) -> Tensor:
        count = min(self.top_m, batch.logits.shape[1])
        logs = batch.once((GeneralisedEntropy, count), lambda: log_terms(batch.logits, count))
        return -(self.gamma * logs).exp().sum(1)


def log_terms(logits: Tensor, count: int) -> Tensor:
    """Returns log(q·(1 − q)) in float64: a small γ revives terms that float32 loses, and a large one loses more."""
    odds, top = log_odds_against(logits).double()[:, None], logits.topk(count).values.double()
    log_first = logsigmoid(-odds)
    log_others = top[:, 1:] - top[:, :1] + log_first
    return torch.cat([log_first + logsigmoid(odds), log_others + (-log_others.exp()).log1p()], 1)
