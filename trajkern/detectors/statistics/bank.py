"""Collects the bank of training features that nearest-neighbour detectors search."""

from torch import Tensor

from trajkern.core.checks import within
from trajkern.detectors.framework import Batch, Component, Fitting, stored
from trajkern.detectors.framework.chunks import CHUNK_ROWS
from trajkern.ops import KnnBank
from trajkern.ops.rows import RowCollector


class BankRows:
    """This statistic keeps every (N, D) row, in float32 and in order. A merge puts the other's rows last."""

    def __init__(self) -> None:
        self._collector, self._count = RowCollector(), 0

    def add(self, rows: Tensor) -> None:
        self._collector.add(rows.float())
        self._count += len(rows)

    def merge(self, other: "BankRows") -> None:
        # A large bank is in a file, and only a chunk of it may be copied to memory.
        for chunk in other._collector.rows().split(CHUNK_ROWS) if other._count else ():
            self.add(chunk)

    def finish(self) -> KnnBank:
        return KnnBank.from_collector(self._collector)


class FeatureBank(Component, kind="feature-bank"):
    """This component holds every training feature, at unit length, for nearest-neighbour searches."""

    needs = ("features",)

    op: KnnBank = stored()

    def start(self, fitting: Fitting) -> None:
        self._rows = BankRows()

    def update(self, batch: Batch) -> None:
        self._rows.add(self.rows_of(batch))

    def finish(self, fitting: Fitting) -> None:
        self.op = self._rows.finish()

    def rows_of(self, batch: Batch) -> Tensor:
        """Returns the batch's features as the bank holds them."""
        return batch.unit_features.float()

    def neighbour(self, k: int | None, default: int) -> int:
        """Returns `k`, or the default if it is None, after checking that the bank has that many rows."""
        return within("k", k, default, len(self.op), "rows in the bank")

    def kth_distance(self, batch: Batch, k: int) -> Tensor:
        """Returns each row's squared distance to its k-th neighbour. One search serves every k that was announced."""
        queries, announced = self.rows_of(batch), batch.requests[self]
        if len(announced) < 2 or k not in announced:
            return batch.once((self, k), lambda: self.op.kth_distance(queries, k))
        return batch.once((self, *sorted(announced)), lambda: self._distances(queries, sorted(announced)))[k]

    def _distances(self, queries: Tensor, ranks: list[int]) -> dict[int, Tensor]:
        distances = self.op.topk(queries, ranks[-1])[0]
        return {k: distances[:, k - 1].clone() for k in ranks}


class RawFeatureBank(FeatureBank, kind="raw-feature-bank"):
    """This component holds every training feature at its own length."""

    def rows_of(self, batch: Batch) -> Tensor:
        return batch.features.float()
