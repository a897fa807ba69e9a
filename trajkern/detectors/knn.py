"""Distance to the k-th nearest training feature, on the unit sphere."""

import warnings

from torch import Tensor

from trajkern.detectors.base import Detector
from trajkern.detectors.batch import Batch
from trajkern.detectors.checks import check_count
from trajkern.detectors.fitting import Fitting
from trajkern.detectors.part import Part, stored, uses
from trajkern.detectors.registry import register
from trajkern.errors import SmallDataWarning
from trajkern.ops import KnnBank
from trajkern.ops.rows import RowCollector


class FeatureBank(Part, kind="feature-bank"):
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
        """Resolve a setting `k`: the default shrinks to fit the bank, but a value that the user gave does not."""
        size = len(self.op)
        if k is not None and k > size:
            raise ValueError(f"k = {k} is more than the {size} rows in the bank")
        if k is None and default > size:
            warnings.warn(f"k shrinks from {default} to {size}, the size of the bank", SmallDataWarning, stacklevel=2)
        return min(default, size) if k is None else k

    def kth_distance(self, batch: Batch, k: int) -> Tensor:
        return batch.once((self, k), lambda: self.op.kth_distance(batch.unit_features.float(), k))


@register("knn")
class Knn(Detector):
    """Minus the squared distance to the k-th nearest row of the bank."""

    k: int | None = None
    """None means 50."""

    bank: FeatureBank = uses(lambda _: FeatureBank())
    neighbour: int = stored()

    def check_settings(self) -> None:
        if self.k is not None:
            check_count("k", self.k)

    def finish(self, fitting: Fitting) -> None:
        self.neighbour = self.bank.neighbour(self.k, default=50)

    def evaluate(self, batch: Batch) -> Tensor:
        return -self.bank.kth_distance(batch, self.neighbour)
