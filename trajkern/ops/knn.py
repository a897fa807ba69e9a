"""Exact k-nearest-neighbour search."""

import operator

from torch import Tensor

from trajkern.ops.base import Op
from trajkern.ops.inputs import Array, as_batch, as_parameter


class KnnBank(Op):
    """Searches `rows` (N, D), which it copies and does not normalise, by squared Euclidean distance.

    A query with a NaN or an infinity gets NaN distances and the index −1.
    """

    kernel_name = "knn"

    def __init__(self, rows: Array) -> None:
        self._start({"rows": as_parameter(rows, "the bank", ("N", "D"))})

    @property
    def rows(self) -> Tensor:
        return self._state["rows"]

    def __len__(self) -> int:
        return len(self.rows)

    def kth_distance(self, queries: Array, k: int) -> Tensor:
        """The (Q,) distances to each query's k-th nearest row."""
        return self._search(queries, k, kth_only=True)[0][:, 0]

    def topk(self, queries: Array, k: int) -> tuple[Tensor, Tensor]:
        """The (Q, k) distances and indices of the nearest rows, ascending. Ties go to the lower index."""
        return self._search(queries, k, kth_only=False)

    def _search(self, queries: Array, k: int, kth_only: bool) -> tuple[Tensor, Tensor]:
        count, width = self.rows.shape
        if isinstance(k, bool) or not hasattr(k, "__index__"):
            raise TypeError(f"k must be an integer, not {k!r}")
        k = operator.index(k)
        if not 1 <= k <= count:
            raise ValueError(f"k = {k} must be between 1 and the bank's size, {count} rows")
        queries = as_batch(queries, "queries", (width,))
        return self._kernel(queries.device)(queries, k, kth_only)
