"""ODIN scores the softmax of a perturbed input."""

from torch import Tensor

from trajkern.core.checks import check_finite, check_positive
from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.models.readings import OdinPerturbation, Reading


def checked_deviations(epsilon: float, std: float | tuple[float, ...] | None) -> tuple[float, ...] | None:
    """Checks the settings of a step on the pixels, and returns `std` as a reading takes it."""
    check_finite("epsilon", epsilon)
    if epsilon < 0:
        raise ValueError(f"epsilon must not be negative, but is {epsilon}")
    deviations = () if std is None else std if isinstance(std, tuple) else (std,)
    for deviation in deviations:
        check_positive("std", deviation)
    return tuple(map(float, deviations)) or None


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
        checked_deviations(self.epsilon, self.std)

    def own_readings(self) -> tuple[Reading, ...]:
        std = checked_deviations(self.epsilon, self.std)
        return (OdinPerturbation(float(self.temperature), float(self.epsilon), std),)

    def evaluate(self, batch: Batch) -> Tensor:
        (logits,) = batch.reading(*self.own_readings())
        # At T = 1,000 all scores lie within a hair of 1/C.
        return (logits.double() / self.temperature).softmax(1).amax(1)
