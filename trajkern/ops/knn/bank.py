"""The `KnnBank` class, and its form in `torch.compile`."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.core.tensors import as_dense_tensor
from trajkern.io import storage
from trajkern.ops.base import Op, lend
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_filled, check_finite
from trajkern.ops.knn.radius import as_number, as_radius
from trajkern.ops.rows import RowCollector, joined

_INDEX_PREFIX = "index."
_FILE_CONTENT = "bank"


class KnnBank(Op):
    """An exact nearest-neighbour search by squared Euclidean distance.

    A query with a NaN or an infinity gets NaN distances and the index −1.

    Args:
        rows: The (N, D) rows to search. They are copied, and are not normalised.

    Raises:
        ValueError: If `rows` is empty, has another shape, or is not finite.

    Example:
        >>> bank = KnnBank(torch.tensor([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]]))
        >>> bank.topk(torch.tensor([[3.0, 3.0]]), k=2)
        (tensor([[ 1., 13.]]), tensor([[1, 2]]))
    """

    kernel_name = "knn"
    _saved_name = "knn-bank"
    _lazy = False

    def __init__(self, rows: Array) -> None:
        given = as_dense_tensor(rows, "the bank")
        rows = as_filled(given, "the bank", ("N", "D"))
        check_finite(rows, "the bank")
        # A conversion is already a copy, and a second one would double a large bank's peak memory.
        is_large_copy = rows.data_ptr() != given.data_ptr() and rows.nbytes >= storage.MAPPED_BYTES
        self._adopt(rows if is_large_copy else joined([rows]), {}, lazy=True)

    @classmethod
    def from_chunks(cls, chunks: Iterable[Array], *, directory: str | os.PathLike[str] | None = None) -> "KnnBank":
        """Builds a bank that may be larger than the memory.

        Args:
            chunks: The rows, as (n, D) pieces that are read once.
            directory: Where the rows go, in a temporary file, from 1 GiB on. A bank on the CPU leaves them there.

        Returns:
            The bank, on the first chunk's device.

        Raises:
            ValueError: If there are no rows, or a chunk has another width or is not finite.
        """
        collector = RowCollector(directory)
        for chunk in chunks:
            collector.add(chunk)
        return cls.from_collector(collector)

    @classmethod
    def from_collector(cls, collector: RowCollector) -> "KnnBank":
        """Builds a bank without copying its rows.

        Args:
            collector: The collector that the rows were added to.

        Returns:
            The bank.
        """
        return cls.__new__(cls)._adopt(collector.rows(), {})

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "KnnBank":
        """Builds a bank from saved tensors.

        Args:
            state: What `state_dict` returned. Rows of 1 GiB or more are used where they are, and are not read if
                their index comes with them.

        Returns:
            The bank, on the tensors' device.

        Raises:
            ValueError: If a tensor has the wrong shape, or a row that is read is not finite.
        """
        rows = as_filled(state["rows"], "the bank", ("N", "D"))
        parts = {
            key.removeprefix(_INDEX_PREFIX): as_dense_tensor(part, key) for key, part in state.items() if key != "rows"
        }
        index = {key: joined([part]) for key, part in parts.items()}
        small = rows.nbytes < storage.MAPPED_BYTES
        if small or not index:
            check_finite(rows, "the bank")
        return cls.__new__(cls)._adopt(joined([rows]) if small else rows, index)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the rows, and for a large bank on the CPU the index too, which saves packing it again."""
        is_large = self.device.type == "cpu" and self.rows.nbytes >= storage.MAPPED_BYTES
        index = getattr(self.pack()._kernel(self.device), "index", None) if is_large else None
        if index is None:
            return super().state_dict()
        return super().state_dict() | {_INDEX_PREFIX + key: lend(part) for key, part in index._asdict().items()}

    def save(self, path: storage.FilePath) -> None:
        """Writes the bank to one safetensors file, atomically.

        Args:
            path: The file to write or replace.
        """
        storage.write(path, {}, self.state_dict(), {}, content=_FILE_CONTENT)

    @classmethod
    def load(cls, path: storage.FilePath, *, verify: bool = False) -> "KnnBank":
        """Opens a saved bank.

        Args:
            path: The file. Rows of 1 GiB or more stay in it, so it must not be edited in place.
            verify: Whether to check those rows for damage too, which reads them all.

        Returns:
            The bank, on the CPU.

        Raises:
            FileFormatError: If the file is damaged, or holds something else.
        """
        with storage.read(path, content=_FILE_CONTENT, verify=verify) as (_, tensors):
            return cls.from_state_dict(tensors)

    def pack(self) -> "KnnBank":
        """Builds the full index now, so that no later search pauses to build it.

        Only a bank on the CPU that came from `KnnBank(rows)` lacks it. Its answers are the same either way.

        Returns:
            The bank itself.
        """
        self._lazy = False
        if finish := getattr(self._kernel(self.device), "pack", None):
            finish()
        return self

    def _adopt(self, rows: Tensor, index: dict[str, Tensor], lazy: bool = False) -> "KnnBank":
        self._saved_index, self._lazy = index, lazy
        self._start({"rows": rows})
        self._saved_index = {}
        return self

    def _prepare(self) -> None:
        self.pack()

    def _cpu_options(self) -> dict[str, Any]:
        return {"index": self._saved_index, "lazy": self._lazy}

    @property
    def rows(self) -> Tensor:
        """The (N, D) rows, which must not be changed."""
        return lend(self._state["rows"])

    def __len__(self) -> int:
        return len(self.rows)

    def kth_distance(self, queries: Array, k: int, *, at_most: float | None = None) -> Tensor:
        """Measures each query's distance to its k-th nearest row, which is quicker than `topk`.

        Args:
            queries: The (Q, D) queries, on any device.
            k: The number of neighbours.
            at_most: A squared distance, rounded to float32. The result is exactly the lesser of it and the k-th
                distance, and a query that is far from every row costs less.

        Returns:
            The (Q,) squared distances.

        Raises:
            ValueError: If `queries` has another shape, `k` is not between 1 and the bank's size, or `at_most` is
                negative or NaN.
        """
        return self._search(queries, k, True, at_most)[0][:, 0]

    def topk(self, queries: Array, k: int, *, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        """Finds each query's k nearest rows.

        Args:
            queries: The (Q, D) queries, on any device.
            k: The number of neighbours.
            at_most: A squared distance, rounded to float32. A neighbour beyond it gets this distance and the index −1.

        Returns:
            The (Q, k) squared distances, ascending, and the rows' indices. Ties go to the lower index.

        Raises:
            ValueError: If `queries` has another shape, `k` is not between 1 and the bank's size, or `at_most` is
                negative or NaN.
        """
        return self._search(queries, k, False, at_most)

    def neighbours(self, k: int, *, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        """Finds each row's k nearest other rows. A duplicate of a row is another row.

        Args:
            k: The number of neighbours.
            at_most: As in `topk`.

        Returns:
            What `topk` returns, with one line for each of `rows`.

        Raises:
            ValueError: If `k` is not between 1 and one less than the bank's size, or `at_most` is negative or NaN.
        """
        k = _checked_k(k, len(self) - 1, "the number of other rows")
        return _without_own(*self.topk(self.rows, k + 1, at_most=at_most))

    def _search(self, queries: Array, k: int, kth_only: bool, at_most: float | None) -> tuple[Tensor, Tensor]:
        if is_compiling() and not self._for_export:
            results = custom_op(torch.as_tensor(queries).detach(), self._handle, k, kth_only, as_number(at_most))
            return results[0], results[-1]
        return self.run(queries, k, kth_only, at_most)

    def run(self, queries: Array, k: int, kth_only: bool, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        """Searches outside any compiled graph. It is what the custom op calls.

        Args:
            queries: The (Q, D) queries, on any device.
            k: The number of neighbours.
            kth_only: Whether only the k-th distance is wanted.
            at_most: As in `topk`.

        Returns:
            What `topk` returns, or with `kth_only` the (Q, 1) distances and a value to be ignored.
        """
        count, width = self._state["rows"].shape
        k = _checked_k(k, count, "the bank's size")
        queries = as_batch(queries, "queries", (width,))
        return self._kernel(queries.device)(queries, k, kth_only, as_radius(at_most))


def _checked_k(k: int, most: int, what: str) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, not {k!r}")
    k = operator.index(k)
    if not 1 <= k <= most:
        raise ValueError(f"k = {k} must be between 1 and {what}, {most} rows")
    return k


def _without_own(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Drops from line i the neighbour i, or the last one where earlier duplicates have left no room for it."""
    own = torch.arange(len(indices), device=indices.device)[:, None]
    moves_up = (indices[:, :-1] == own).cumsum(1) > 0
    return values[:, 1:].where(moves_up, values[:, :-1]), indices[:, 1:].where(moves_up, indices[:, :-1])


# torch 2.6 infers no schema from `list[Tensor]`.
@torch.library.custom_op(
    "trajkern::knn",
    mutates_args=(),
    schema="(Tensor queries, SymInt handle, SymInt k, bool kth_only, float? at_most=None) -> Tensor[]",
)
def custom_op(queries: Tensor, handle: int, k: int, kth_only: bool, at_most: float | None = None) -> list[Tensor]:
    distances, indices = packed_op(handle, "knn").run(queries, k, kth_only, at_most)
    return [distances.contiguous()] if kth_only else [distances.contiguous(), indices.contiguous()]


@custom_op.register_fake
def _result_shapes(queries: Tensor, handle: int, k: int, kth_only: bool, at_most: float | None = None) -> list[Tensor]:
    distances = queries.new_empty((queries.shape[0], 1 if kth_only else k), dtype=torch.float32)
    return [distances] if kth_only else [distances, torch.empty_like(distances, dtype=torch.int64)]
