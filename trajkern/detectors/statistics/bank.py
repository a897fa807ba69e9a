"""The bank of training features that nearest-neighbour detectors search."""

from torch import Tensor

from trajkern.core.checks import within
from trajkern.detectors.framework import Batch, Component, Fitting, stored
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
