"""Collects the bank of training features that nearest-neighbour detectors search."""

import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trajkern.core.checks import within
from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored
from trajkern.detectors.framework.chunks import CHUNK_ROWS
from trajkern.ops import KnnBank
from trajkern.ops.knn.segments import Bank, extended, rows_at, segments_of
from trajkern.ops.rows import RowCollector

_FEWEST_TO_COMPARE_DIRECTIONS = 8

nearest_distances: ContextVar[list[Tensor] | None] = ContextVar("nearest_distances", default=None)
"""A list that is set here receives the squared distances to the nearest rows, whenever a detector reads those."""


class BankRows:
    """This statistic keeps every (N, D) row, in float32 and in order. A merge puts the other's rows last.

    Attributes:
        packed: The bank of the rows up to the last `finish`. A component stores it, so `state_dict` leaves it out.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.packed: Bank | None = None
        self._device, self._collector, self._count = device, RowCollector(), 0

    def add(self, rows: Tensor) -> None:
        self._collector.add(rows.to(self._device, torch.float32))
        self._count += len(rows)

    def merge(self, other: "BankRows") -> None:
        parts = [] if other.packed is None else [segment.rows for segment in segments_of(other.packed)]
        self._add_all(parts + other._unpacked())

    def finish(self) -> Bank:
        if self.packed is None:
            self.packed = KnnBank.from_collector(self._collector)
        elif self._count:
            self.packed = extended(self.packed, self._collector.rows())
        self._collector, self._count = RowCollector(), 0
        return self.packed

    def state_dict(self) -> dict[str, Any]:
        return {"unpacked": [rows.cpu() for rows in self._unpacked()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unpacked"] and self._device is not None and self._device.type == "meta":
            raise ValueError("a saved bank has rows that are not packed")
        self._add_all(state["unpacked"])

    def _unpacked(self) -> list[Tensor]:
        return [self._collector.rows()] if self._count else []

    def _add_all(self, parts: list[Tensor]) -> None:
        # A large bank is in a file, and only a chunk of it may be copied to memory.
        for chunk in (chunk for part in parts for chunk in part.split(CHUNK_ROWS)):
            self.add(chunk)


class FeatureBank(Component, kind="feature-bank"):
    """This component holds every training feature, at unit length, for nearest-neighbour searches."""

    needs = ("features",)

    rows: BankRows = accumulated(lambda _, fitting: BankRows(fitting.device))
    op: Bank = stored()

    def resume_from(self, fitted: "FeatureBank") -> None:
        self.rows.packed = fitted.op

    def update(self, batch: Batch) -> None:
        self.rows.add(self.rows_of(batch))

    def finish(self, fitting: Fitting) -> None:
        self.op = self.rows.finish()

    def nearest_learned(self, batch: Batch) -> Tensor | None:
        """Gives each nearest row the query's length. Narrow features are too often alike in direction by chance."""
        if batch.features.shape[1] < _FEWEST_TO_COMPARE_DIRECTIONS:
            return None
        return self._nearest_rows(batch) * batch.features.norm(dim=1, keepdim=True)

    def _nearest_rows(self, batch: Batch) -> Tensor:
        return rows_at(self.op, self.op.topk(self.rows_of(batch), 1)[1][:, 0])

    def rows_of(self, batch: Batch) -> Tensor:
        """Returns the batch's features as the bank holds them."""
        return batch.unit_features.float()

    def neighbour(self, k: int | None, default: int) -> int:
        """Returns `k`, or the default if it is None, after checking that the bank has that many rows."""
        return within("k", k, default, len(self.op), "rows in the bank")

    def announce_within(self, batch: Batch, ranks: list[int], at_most: float) -> None:
        """Announces ranks whose distances need to be exact only up to `at_most`."""
        batch.requests[self, "within"].update((k, at_most) for k in ranks)

    def kth_distance(self, batch: Batch, k: int, at_most: float = math.inf) -> Tensor:
        """Returns each row's squared distance to its k-th neighbour. One search serves every k that was announced.

        A distance beyond `at_most` may be given as any value from `at_most` up to itself.
        """
        announced = batch.requests[self, "within"] | {(rank, math.inf) for rank in batch.requests[self]}
        wanted = announced if any(rank == k and limit >= at_most for rank, limit in announced) else {(k, at_most)}
        ranks, radius = sorted({rank for rank, _ in wanted}), max(radius for _, radius in wanted)
        return batch.once((self, radius, *ranks), lambda: self._distances(self.rows_of(batch), ranks, radius))[k]

    def _distances(self, queries: Tensor, ranks: list[int], radius: float) -> dict[int, Tensor]:
        limit: dict[str, Any] = {"at_most": radius} if radius < math.inf else {}
        if len(ranks) == 1:
            by_rank = {ranks[0]: self.op.kth_distance(queries, ranks[0], **limit)}
        else:
            distances = self.op.topk(queries, ranks[-1], **limit)[0]
            by_rank = {k: distances[:, k - 1] for k in ranks}
        found = None if torch.compiler.is_compiling() else nearest_distances.get()
        if found is not None and ranks[0] == 1 and self.tells_copies(queries.shape[1]):
            found.append(by_rank[1])
        return by_rank

    def tells_copies(self, width: int) -> bool:
        """Tells whether a distance of about 0 to a row means a copy of it, and not a chance likeness in direction."""
        return width >= _FEWEST_TO_COMPARE_DIRECTIONS


class RawFeatureBank(FeatureBank, kind="raw-feature-bank"):
    """This component holds every training feature at its own length."""

    def rows_of(self, batch: Batch) -> Tensor:
        return batch.features.float()

    def tells_copies(self, width: int) -> bool:
        return False  # its distances have no scale by which to call one small

    def nearest_learned(self, batch: Batch) -> Tensor | None:
        return self._nearest_rows(batch)
