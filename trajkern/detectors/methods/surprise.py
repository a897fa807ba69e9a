"""Trajectory surprise: how badly each step of a path is predicted from the step before."""

from torch import Tensor

from trajkern.detectors.framework import Batch, Detector, register, uses
from trajkern.detectors.statistics.routes import Transitions


@register("trajectory")
class Trajectory(Detector):
    """Minus the surprise, summed over depth."""

    width: int = 256
    """What states of unequal widths are projected to."""
    hidden: int = 512
    epochs: int = 12

    transitions: Transitions = uses(lambda self: Transitions(unit_states=False, **self.settings))

    def evaluate(self, batch: Batch) -> Tensor:
        return -batch[self.transitions].sum(1)
