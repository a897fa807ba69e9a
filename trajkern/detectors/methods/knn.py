"""The kNN detector measures the distance to the training features, on the unit sphere."""

from torch import Tensor

from trajkern.core.checks import check_count
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.statistics.bank import FeatureBank


@register("knn")
class Knn(Detector):
    """Scores minus the squared distance to the k-th nearest training feature, with all scaled to unit length.

    Args:
        k: The neighbour whose distance counts. None means 50, or the last row of a smaller bank.
    """

    grid = {"k": (50, 100, 200, 500, 1000)}

    k: int | None = None

    bank: FeatureBank = uses(lambda _: FeatureBank())
    neighbour: int = stored()

    def check_settings(self) -> None:
        check_count("k", self.k, allow_none=True)

    def finish(self, fitting: Fitting) -> None:
        self.neighbour = self.bank.neighbour(self.k, default=50)

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.neighbour)

    def evaluate(self, batch: Batch) -> Tensor:
        return -self.bank.kth_distance(batch, self.neighbour)
