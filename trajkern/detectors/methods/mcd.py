"""Monte Carlo dropout measures how much the prediction changes when the model's dropout is left on."""

from torch import Tensor

from trajkern.core.checks import check_choice, check_count
from trajkern.detectors.framework import Batch, register
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.models.dropout import DropoutSamples
from trajkern.models.readings import Reading

_MAX_SAMPLES = 100_000
"""Each sample costs a pass, and a file can declare any number."""


@register("mcd")
class MonteCarloDropout(ComparesClasses):
    """Scores minus the variance of the softmax over dropout masks, averaged over the classes.

    Args:
        samples: The number of masks. Every input gets the same ones.
        mode: "var" scores the variance, and "mean" the largest of the averaged probabilities.
    """

    needs = ("logits",)
    condition = "it needs a model with dropout, and runs it 30 times"

    samples: int = 30
    mode: str = "var"

    def check_settings(self) -> None:
        check_count("samples", self.samples)
        if not 2 <= self.samples <= _MAX_SAMPLES:
            raise ValueError(f"samples must be from 2 to {_MAX_SAMPLES:,}, not {self.samples}")
        check_choice("mode", self.mode, ("var", "mean"))

    def own_readings(self) -> tuple[Reading, ...]:
        return (DropoutSamples(int(self.samples)),)

    def evaluate(self, batch: Batch) -> Tensor:
        variance, doubt = batch.reading(*self.own_readings())[0].unbind(1)
        return -variance if self.mode == "var" else 1 - doubt.double()
