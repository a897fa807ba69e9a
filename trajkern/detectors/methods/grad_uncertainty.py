"""Scores the gradient that a label of all classes at once would give the weights."""

from torch import Tensor

from trajkern.core.checks import check_choice
from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.models.gradient_readings import WeightGradient
from trajkern.models.readings import Reading


@register("grad-uncertainty")
class GradUncertainty(ComparesClasses):
    """Scores the squared length of the gradient of Σ log p by the model's weights.

    Args:
        parameters: "all" takes a backward pass for each input. "head" takes the last layer's weight and bias alone,
            which gives (‖h‖² + 1)·Σ (C·p − 1)², and needs no further pass.
    """

    needs = ("logits",)

    parameters: str = "all"

    def check_settings(self) -> None:
        check_choice("parameters", self.parameters, ("all", "head"))

    def own_readings(self) -> tuple[Reading, ...]:
        return (WeightGradient(),) if self.parameters == "all" else ()

    def requirements(self) -> set[str]:
        return super().requirements() if self.parameters == "all" else {"features", "logits"}

    def evaluate(self, batch: Batch) -> Tensor:
        if self.parameters == "all":
            return batch.reading(WeightGradient())[0][:, 0]
        p = batch.logits.softmax(1)
        return (batch.features.square().sum(1) + 1) * (p.shape[1] * p - 1).square().sum(1)
