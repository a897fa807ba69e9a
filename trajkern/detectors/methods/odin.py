"""ODIN scores the softmax of a perturbed input."""

from torch import Tensor

from trajkern.core.checks import check_finite, check_positive
from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.models.readings import OdinPerturbation, Reading


@register("odin")
class Odin(ComparesClasses):
    """Scores the largest softmax probability, at a high temperature, after a step on the input that raises it.

    Args:
        temperature: What the logits are divided by.
        epsilon: The size of the step, for pixels that run from 0 to 1.
        std: What preprocessing divides each channel by. None means a timm model's own, else ImageNet's for RGB, else
            0.5.
    """

    needs = ("logits",)
    grid = {"temperature": (1, 10, 100, 1000), "epsilon": (0.0014, 0.0028)}

    temperature: float = 1000.0
    epsilon: float = 0.0014
    std: float | tuple[float, ...] | None = None

    def check_settings(self) -> None:
        check_positive("temperature", self.temperature)
        check_finite("epsilon", self.epsilon)
        if self.epsilon < 0:
            raise ValueError(f"epsilon must not be negative, but is {self.epsilon}")
        for deviation in self._deviations():
            check_positive("std", deviation)

    def own_readings(self) -> tuple[Reading, ...]:
        std = tuple(map(float, self._deviations())) or None
        return (OdinPerturbation(float(self.temperature), float(self.epsilon), std),)

    def evaluate(self, batch: Batch) -> Tensor:
        (logits,) = batch.reading(*self.own_readings())
        # At T = 1,000 all scores lie within a hair of 1/C.
        return (logits.double() / self.temperature).softmax(1).amax(1)

    def _deviations(self) -> tuple[float, ...]:
        return () if self.std is None else self.std if isinstance(self.std, tuple) else (self.std,)
