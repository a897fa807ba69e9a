"""Scores the Shannon entropy of the softmax."""

from torch import Tensor

from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.softmax import LEAST_LOG, ComparesClasses


@register("entropy")
class Entropy(ComparesClasses):
    """Scores Σ p·log p, which is minus the entropy of the softmax p. It has no settings."""

    needs = ("logits",)

    def evaluate(self, batch: Batch) -> Tensor:
        gaps = (batch.logits - batch.logits.amax(1, keepdim=True)).clamp_min_(LEAST_LOG)
        shares = gaps.exp()
        total, weighted = shares.sum(1), gaps.mul_(shares).sum(1)
        # The winners' shares are exactly 1. Summed apart, they do not swallow the others, so confident rows do not tie.
        others = shares.frac_().sum(1)
        return weighted / total - ((total - others).round() - 1 + others).log1p()
