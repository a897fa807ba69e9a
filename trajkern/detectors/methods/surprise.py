"""The trajectory detector measures how badly each step of a path is predicted from the step before."""

from torch import Tensor

from trajkern.detectors.framework import Batch, Detector, register, uses
from trajkern.detectors.statistics.routes import Transitions


@register("trajectory")
class Trajectory(Detector):
    """Scores minus the surprise, which is the error in predicting each block's state from the last, summed over depth.

    Args:
        width: The width that states of unequal widths are projected to.
        hidden: The width of the predictor's hidden layer.
        epochs: The number of passes over the predictor's training sample.
    """

    width: int = 256
    hidden: int = 512
    epochs: int = 12

    transitions: Transitions = uses(lambda self: Transitions(unit_states=False, **self.settings))

    def evaluate(self, batch: Batch) -> Tensor:
        return -batch[self.transitions].sum(1)
