"""These detectors score the Mahalanobis distance, plain or relative, of raw or unit-length features."""

from torch import Tensor

from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, uses
from trajkern.detectors.statistics.gaussians import Gaussians


@register("mds")
class Mds(Detector):
    """Scores minus the squared Mahalanobis distance to the nearest class mean. It has no settings."""

    needs = ("labels",)

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=False))

    def evaluate(self, batch: Batch) -> Tensor:
        return -batch[self.gaussians].distance


@register("mdspp")
class MdsPlusPlus(Mds):
    """Scores as `mds` does, on unit-length features, which is Mahalanobis++. It has no settings."""

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=True))


@register("rmds")
class RelativeMds(Detector):
    """Scores the squared distance to one Gaussian of all rows, minus that to the nearest class. It has no settings."""

    needs = ("labels",)

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=False, background=True))

    def finish(self, fitting: Fitting) -> None:
        if fitting.class_count < 2:
            raise TooLittleDataError(
                f"{self.name} needs two classes or more: with one, every score is 0. Use mdspp or knn"
            )

    def evaluate(self, batch: Batch) -> Tensor:
        nearest = batch[self.gaussians]
        return nearest.background_distance - nearest.distance


@register("rmdspp")
class RelativeMdsPlusPlus(RelativeMds):
    """Scores as `rmds` does, on unit-length features. It has no settings."""

    gaussians: Gaussians = uses(lambda _: Gaussians(unit=True, background=True))
