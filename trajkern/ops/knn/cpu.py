"""Packs a bank for the CPU kernel."""

import math

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.knn.index import KnnIndex, build_index


class CpuKnn:
    def __init__(self, target: str, rows: Tensor, index: dict[str, Tensor] | None = None) -> None:
        self.index = KnnIndex(**index) if index else build_index(rows, target)
        self.native = _cpu.Knn(target, self.index.arrays(rows))

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        distances, indices = self.native.run(queries.numpy(), k, kth_only, get_num_threads(), at_most)
        return from_numpy(distances), None if kth_only else from_numpy(indices)


pack = CpuKnn
