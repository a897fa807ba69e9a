"""Detectors that read only the logits."""

from torch import Tensor

from trajkern.detectors.base import Detector
from trajkern.detectors.batch import Batch
from trajkern.detectors.registry import register


@register("msp")
class MaxSoftmax(Detector):
    """The largest softmax probability, in float64: float32 rounds it to 1 from a logit margin of 17."""

    needs = ("logits",)

    def evaluate(self, batch: Batch) -> Tensor:
        return batch.logits.double().softmax(1).amax(1)
