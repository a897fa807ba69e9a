"""Distance to the k-th nearest training feature, on the unit sphere."""

from torch import Tensor

from trajkern.core.checks import check_count, within
from trajkern.detectors.framework.batch import Batch
from trajkern.detectors.framework.component import Component, stored, uses
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.registry import register
from trajkern.ops import KnnBank
from trajkern.ops.rows import RowCollector


class FeatureBank(Component, kind="feature-bank"):
    """Every training feature, at unit length."""

    needs = ("features",)

    op: KnnBank = stored()

    def start(self, fitting: Fitting) -> None:
        self._rows = RowCollector()

    def update(self, batch: Batch) -> None:
        self._rows.add(batch.unit_features.float())

    def finish(self, fitting: Fitting) -> None:
        self.op = KnnBank.from_collector(self._rows)

    def neighbour(self, k: int | None, default: int) -> int:
        return within("k", k, default, len(self.op), "rows in the bank")

    def kth_distance(self, batch: Batch, k: int) -> Tensor:
        """One search serves every k that has been announced."""
        queries, announced = batch.unit_features.float(), batch.requests[self]
        if len(announced) < 2 or k not in announced:
            return batch.once((self, k), lambda: self.op.kth_distance(queries, k))
        return batch.once((self, *sorted(announced)), lambda: self._distances(queries, sorted(announced)))[k]

    def _distances(self, queries: Tensor, ranks: list[int]) -> dict[int, Tensor]:
        distances = self.op.topk(queries, ranks[-1])[0]
        return {k: distances[:, k - 1].clone() for k in ranks}


@register("knn")
class Knn(Detector):
    """Minus the squared distance to the k-th nearest row of the bank."""

    grid = {"k": (50, 100, 200, 500, 1000)}

    k: int | None = None
    """None means 50."""

    bank: FeatureBank = uses(lambda _: FeatureBank())
    neighbour: int = stored()

    def check_settings(self) -> None:
        if self.k is not None:
            check_count("k", self.k)

    def finish(self, fitting: Fitting) -> None:
        self.neighbour = self.bank.neighbour(self.k, default=50)

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.neighbour)

    def evaluate(self, batch: Batch) -> Tensor:
        return -self.bank.kth_distance(batch, self.neighbour)
