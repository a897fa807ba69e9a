"""Packs a bank for the CPU kernel, as far as the work that is asked of it pays for."""

import math
import os
from threading import RLock
from typing import Any

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.knn.index import KnnIndex, build_index, head_size

# The full index costs about what it saves on this many queries, and on as many again for each `_FIXED_ROWS` / N,
# since the principal components cost the same for any number N of rows.
_QUERIES_THAT_PAY, _FIXED_ROWS = 2000, 30_000
# A call reads the codes once for all its queries, which costs about as much as this many more.
_QUERIES_PER_CALL = 5


class CpuKnn:
    """This kernel has the full index from the start, unless it is `lazy`.

    A lazy one builds a quick index at its first search, and the full one in the search that brings its work to where
    that pays. An index never changes an answer.

    Attributes:
        index: The full index, once there is one.
        native: The search over the best index so far.
    """

    def __init__(self, target: str, rows: Tensor, index: dict[str, Tensor] | None = None, lazy: bool = False) -> None:
        self._target, self._rows = target, rows
        self.index: KnnIndex | None = None
        self.native: Any = None
        has_head = head_size(*rows.shape) > 0
        self._queries_left = _QUERIES_THAT_PAY * (1 + _FIXED_ROWS / len(rows)) if has_head else 0
        # A lock for each process, since one that was held during a fork would stay held in the child.
        self._locks: dict[int, RLock] = {}
        if index:
            self._use(KnnIndex(**index))
        elif not lazy:
            self.pack()

    def pack(self) -> None:
        """Builds the full index, unless there is one."""
        with self._lock():
            if self.index is None:
                self._use(build_index(self._rows, self._target))

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        if self.index is None:
            self._prepare_for(len(queries))
        distances, indices = self.native.run(queries.numpy(), k, kth_only, get_num_threads(), at_most)
        return from_numpy(distances), None if kth_only else from_numpy(indices)

    def _prepare_for(self, queries: int) -> None:
        self._queries_left -= queries + _QUERIES_PER_CALL
        if self.native is not None and self._queries_left > 0:
            return
        lock = self._lock()
        if not lock.acquire(blocking=self.native is None):
            return  # another thread is packing, and the quick index serves meanwhile
        try:
            if self._queries_left <= 0:
                self.pack()
            elif self.native is None:
                self.native = _cpu.Knn(
                    self._target, build_index(self._rows, self._target, quick=True).arrays(self._rows)
                )
        finally:
            lock.release()

    def _use(self, index: KnnIndex) -> None:
        self.native = _cpu.Knn(self._target, index.arrays(self._rows))
        self.index = index

    def _lock(self) -> RLock:
        return self._locks.setdefault(os.getpid(), RLock())


pack = CpuKnn
