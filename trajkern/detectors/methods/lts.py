"""Logit scaling multiplies the logits by the square of SCALE's ratio."""

from torch import Tensor

from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.shaping import Shaping, count_above, sum_ratio
from trajkern.detectors.methods.softmax import energy


@register("lts")
class LogitScaling(Shaping):
    """Scores the energy of r²·z, for r the ratio of the positive features' sum to that of the largest.

    Args:
        percentile: Each row's features above this percentile, and at least one, count as the largest.
    """

    percentile: float = 95.0

    def evaluate(self, batch: Batch) -> Tensor:
        features = batch.features.float().relu()
        largest = features.topk(max(1, count_above(self.percentile, features.shape[1])), sorted=False).values
        ratio = sum_ratio(features.sum(1, keepdim=True), largest.sum(1, keepdim=True))
        return energy(ratio.square() * batch[self.head])
