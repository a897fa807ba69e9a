"""Packs a bank for the CUDA kernels, and plans each search."""

import math

import torch
from torch import Tensor, float32, float64, int64, uint8

from trajkern.ops import _cuda
from trajkern.ops.cuda import CudaKernel, address
from trajkern.ops.knn.centre import centre_of
from trajkern.ops.self_check import WIDTH, SelfCheck

# A search holds at most this many candidates, of 12 bytes each, unless one query alone needs more.
CANDIDATE_BUDGET = 80 << 20
# Rows scanned before the first threshold. Fewer would not fill the GPU.
FIRST_SEGMENT = 1 << 14
# How many times more rows have been scanned after each further segment. Lists of candidates grow in proportion.
SEGMENT_GROWTH = 4
# Up to this many queries take a bank of two segments as one. Their time would otherwise go in launches.
FEW_QUERIES = 32
QUERY_TILE = 128
MAX_QUERIES = 1 << 14


def first_segment(rows: int, queries: int, k: int) -> int:
    """Returns how many rows are scanned before the first threshold. If all are, a search takes three launches."""
    is_small = queries <= FEW_QUERIES and rows <= SEGMENT_GROWTH * FIRST_SEGMENT
    return rows if is_small else max(FIRST_SEGMENT, 4 * k)


class CudaKnn(CudaKernel):
    overflowed: Tensor | None = None
    """If set to one int32 on the device, it counts the queries that need the full scan."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self.tiles = range(_cuda.FILTER_TILE_COUNT)
        self._count, width = rows.shape
        codes = rows.new_empty(self._count, width + -width % _cuda.SLICE_BYTES, dtype=torch.int8)
        stats = rows.new_empty(self._count, 4, dtype=float32)
        self._native = _cuda.Knn(
            *(self._index, self._count, width, *self._hold(rows), rows.dtype is float64),
            *(*self._hold(centre_of(rows), codes, stats), self._stream()),
        )

    def plan(self, queries: int, k: int) -> tuple[int, int]:
        """Returns how many queries to search together, and how many candidates each may hold."""
        # A far query's list can reach a twentieth of a large bank, and running out of room costs a full scan.
        least_capacity = min(self._count, max(self._count // 16, SEGMENT_GROWTH * max(8 * k, FIRST_SEGMENT)))
        together = max(1, min(CANDIDATE_BUDGET // least_capacity, MAX_QUERIES))
        if together > QUERY_TILE:
            together -= together % QUERY_TILE
        together = max(1, min(together, queries))
        # Few queries get more room, but not without end: one block works on a list, and the whole grid on a full scan.
        return together, min(self._count, max(least_capacity, CANDIDATE_BUDGET // together), 4 * least_capacity)

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        count = queries.shape[0]
        together, capacity = self.plan(count, k)
        columns = 1 if kth_only else k
        distances, indices = self._empty(count, columns), None if kth_only else self._empty(count, k, dtype=int64)
        workspace = self._empty(self._native.workspace_bytes(together, capacity), dtype=uint8)
        for first in range(0, count, together):
            self._native.run(
                queries.data_ptr() + first * queries.shape[1] * queries.element_size(),
                *(queries.dtype is float64, min(together, count - first), k, capacity),
                *(first_segment(self._count, count, k), SEGMENT_GROWTH, self.tile, address(self.overflowed)),
                distances.data_ptr() + 4 * first * columns,
                0 if indices is None else indices.data_ptr() + 8 * first * k,
                *(at_most, workspace.data_ptr(), self._stream()),
            )
        return distances, indices


pack = CudaKnn


def self_check(check: SelfCheck) -> None:
    width = WIDTH // 2 + 2  # a multiple of four, like most features, which the kernels read four at a time
    kernel = check.pack(rows=check.draw(FIRST_SEGMENT + 300, width))
    one, few, many = (check.draw(count, width) for count in (1, 3, FEW_QUERIES + 1))
    check.compare(one, 5, True)
    check.compare(few, 5, False, 1.5 * width)  # about the distance of the nearest rows
    check.compare(many, 5, False, every_tile=True)
    kernel.plan = lambda queries, k: (queries, FIRST_SEGMENT // 2)  # too little room, for the full scan
    check.compare(few, 5, False)
