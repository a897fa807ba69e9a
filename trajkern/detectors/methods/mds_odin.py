"""Scores the Mahalanobis distance after a step on the input that shortens it."""

from torch import Tensor

from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.framework.given_array import digest_of
from trajkern.detectors.methods.odin import checked_deviations
from trajkern.detectors.statistics.gaussians import Gaussians
from trajkern.models.readings import FittedGaussians, MahalanobisPerturbation, Reading


@register("mds-odin")
class MdsOdin(Detector):
    """Scores as `mds` does, after each pixel has moved in the direction that brings the nearest class mean nearer.

    Args:
        epsilon: The size of the step, for pixels that run from 0 to 1.
        std: What preprocessing divides each channel by. None means a timm model's own, else ImageNet's for RGB, else
            0.5.
    """

    needs = ("labels",)
    reads_after_fit = True
    condition = "it runs the model with gradients after its fit, so it cannot score activations from before that"

    epsilon: float = 0.002
    std: float | tuple[float, ...] | None = None

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=False))
    means: Tensor = stored()
    factor: Tensor = stored()
    digest: str | None = stored(default=None)
    """This is in the reading's key, so that a reading which was taken for another fit is refused."""

    def check_settings(self) -> None:
        checked_deviations(self.epsilon, self.std)

    def own_readings(self) -> tuple[Reading, ...]:
        fit = FittedGaussians(self.digest, self.gaussians.op, self.means, self.factor) if self.digest else None
        return (MahalanobisPerturbation(float(self.epsilon), checked_deviations(self.epsilon, self.std), fit),)

    def finish(self, fitting: Fitting) -> None:
        state = self.gaussians.op.state_dict()
        self.means, self.factor = (state[name].to(fitting.device, copy=True) for name in ("means", "factor"))
        self.digest = digest_of(self.means)[:8] + digest_of(self.factor)[:8]

    def evaluate(self, batch: Batch) -> Tensor:
        return -self.gaussians.op.nearest(*batch.reading(*self.own_readings()))[0]
