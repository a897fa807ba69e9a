"""The `KnnBank` class, and its form in `torch.compile`."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from trajkern.core.cautions import caution
from trajkern.core.forking import fork_safe_lock
from trajkern.core.tensors import as_dense_tensor
from trajkern.io import storage
from trajkern.ops import backend
from trajkern.ops.base import Op, lend
from trajkern.ops.custom import packed_op
from trajkern.ops.inputs import Array, as_batch, as_filled, as_floats, as_indices, check_finite
from trajkern.ops.knn import blocks, metrics, saving
from trajkern.ops.knn.blocks import Block, BlockSearch, blocks_in, searches_in
from trajkern.ops.knn.merging import Search, finish_packing, renumbered
from trajkern.ops.knn.radius import as_number, as_radius
from trajkern.ops.knn.saving import SavedBank
from trajkern.ops.rows import RowCollector, collected, joined

_FILE_CONTENT = "bank"
# `neighbours` searches for this many rows at once, which bounds its temporary memory.
_QUERIES_AT_ONCE = 1 << 15
# It orders the changes of banks. A search needs none, since a change replaces the kernels whole.
_changing = fork_safe_lock()


class KnnBank(Op):
    """An exact nearest-neighbour search, to which rows can be added, and from which they can be removed.

    A query with a NaN or an infinity gets NaN distances and the index −1.

    Args:
        rows: The (N, D) rows to search. They are copied, and are packed as the searches come: see `pack`.
        metric: What a search returns. "l2" is the squared Euclidean distance, "cosine" is 1 − cos, and "ip" is the
            inner product, of which the greatest is the best. A zero vector's cosine with anything is 0.

    Raises:
        ValueError: If `rows` is empty, has another shape, or is not finite, or if there is no such metric.

    Examples:
        >>> bank = KnnBank(torch.tensor([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]]))
        >>> bank.topk(torch.tensor([[3.0, 3.0]]), k=2)
        (tensor([[ 1., 13.]]), tensor([[1, 2]]))
    """

    kernel_name = "knn"
    _saved_name = "knn-bank"
    _metric = "l2"
    _saved_indexes: Sequence[dict[str, Tensor]] = ()
    _lazy = False
    # These two are None until the bank changes.
    _size: int | None = None
    _next_index: int | None = None

    def __init__(self, rows: Array, metric: str = "l2") -> None:
        metric = metrics.checked_metric(metric)
        given = as_dense_tensor(rows, "the bank")
        rows = as_filled(given, "the bank", ("N", "D"))
        check_finite(rows, "the bank")
        # A conversion is already a copy, and a second one would double a large bank's peak memory.
        is_large_copy = rows.data_ptr() != given.data_ptr() and saving.is_large(rows)
        self._adopt(SavedBank({"rows": rows if is_large_copy else joined([rows])}, metric, None, ()), lazy=True)

    @classmethod
    def from_chunks(
        cls, chunks: Iterable[Array], *, directory: str | os.PathLike[str] | None = None, metric: str = "l2"
    ) -> "KnnBank":
        """Builds a bank that may be larger than the memory.

        Args:
            chunks: The rows, as (n, D) pieces that are read once.
            directory: Where the rows go, in a temporary file, from 1 GiB on. A bank on the CPU leaves them there.
            metric: As in `KnnBank`.

        Returns:
            The bank, on the first chunk's device.

        Raises:
            ValueError: If there are no rows, or a chunk has another width or is not finite.
            FileNotFoundError: If the rows reach 1 GiB, and `directory` is not a folder.
        """
        metric = metrics.checked_metric(metric)
        if directory is not None and not os.path.isdir(directory):  # a small bank does not use it
            caution(f"there is no folder {directory}, so this will fail if the rows reach 1 GiB: make it first")
        return cls.__new__(cls)._adopt(SavedBank({"rows": collected(chunks, directory)}, metric, None, ()))

    @classmethod
    def from_collector(cls, collector: RowCollector) -> "KnnBank":
        """Builds a bank without copying its rows.

        Args:
            collector: The collector that the rows were added to.

        Returns:
            The bank.
        """
        return cls.__new__(cls)._adopt(SavedBank({"rows": collector.rows()}, "l2", None, ()))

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
        return cls.__new__(cls)._adopt(saving.restore(state))

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the rows, and for a large bank on the CPU the index too, which saves packing it again."""
        with _changing:
            state, packed = self._state, []
            rows = [tensor for name, tensor in state.items() if name.endswith("rows")]
            if self.device.type == "cpu" and any(map(saving.is_large, rows)):
                packed = list(map(saving.packed_index, rows, searches_in(self._kernel(self.device))))
            return saving.dump(SavedBank(state, self._metric, self._next_index, packed))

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
        finish_packing(self._kernel(self.device))
        return self

    def add(self, rows: Array) -> Tensor:
        """Adds rows, and packs only them and the earlier additions that are not much larger.

        Args:
            rows: The (n, D) rows. They are copied, in the dtype and to the device of the bank.

        Returns:
            Their (n,) indices, which follow the last one that was ever given out.

        Raises:
            ValueError: If `rows` has another shape, or is not finite. The bank then stays as it was.
        """
        own = self._state["rows"]
        rows = joined([as_floats(rows, "the added rows", ("N", own.shape[1])).to(own)])
        check_finite(rows, "what was to be added")
        with _changing:
            first, before = self._end(), blocks_in(self._state)
            indices = torch.arange(first, first + len(rows), device=own.device)
            if len(rows):
                self._change(before, blocks.with_block(before, Block(rows, indices.clone())), first + len(rows))
        return indices

    def remove(self, indices: Array | Sequence[int] | int) -> None:
        """Removes rows. Every other row keeps its index, and no index is ever given out again.

        Args:
            indices: The rows' indices.

        Raises:
            IndexError: If the bank has no row with one of them. It then stays as it was.
        """
        chosen = as_indices(indices, "indices").to(self.device).unique()
        with _changing:
            if len(unknown := chosen[(chosen < 0) | (chosen >= self._end())]):
                raise IndexError(f"there is no row {int(unknown[0])}: the indices run from 0 to {self._end() - 1}")
            if len(chosen):
                before = blocks_in(self._state)
                self._change(before, blocks.without_rows(before, chosen), self._end())

    def _change(self, before: list[Block], after: list[Block], next_index: int) -> None:
        """Packs the blocks with new rows, on each device, and only then replaces anything."""
        kernels: dict[torch.device, Any] = {}
        for device, kernel in dict(self._kernels).items():
            known = {id(block.rows): search for block, search in zip(before, searches_in(kernel), strict=True)}
            searches = [known.get(id(rows)) or self._pack_block(rows.to(device), {}) for rows, _ in after]
            kernels[device] = BlockSearch(after, searches, device)
        state, size = blocks.state_of(after), sum(block.size for block in after)
        self._next_index, self._state, self._kernels, self._size = next_index, state, kernels, size

    def _end(self) -> int:
        return len(self) if self._next_index is None else self._next_index

    def _adopt(self, saved: SavedBank, lazy: bool = False) -> "KnnBank":
        self._metric, self._next_index, self._lazy = saved.metric, saved.next_index, lazy
        if saved.next_index is not None:
            self._size = sum(block.size for block in blocks_in(saved.state))
        self._saved_indexes = saved.packed
        self._start(saved.state)
        self._saved_indexes = ()
        return self

    def _pack(self, state: dict[str, Tensor], device: torch.device) -> Search:
        saved = iter(self._saved_indexes)
        if "indices" not in state:
            return self._pack_block(state["rows"], next(saved, {}))
        parts = blocks_in(state)
        return BlockSearch(parts, [self._pack_block(rows, next(saved, {})) for rows, _ in parts], device)

    def _pack_block(self, rows: Tensor, index: dict[str, Tensor]) -> Search:
        def pack_rows(rows: Tensor) -> Search:
            return backend.pack(self.kernel_name, {"rows": rows}, rows.device, index=index, lazy=self._lazy)

        return metrics.pack(self._metric, rows, pack_rows)

    def _pack_for_export(self) -> Search:
        if self._next_index is None:
            return metrics.pack_for_export(self._metric, self.rows)
        rows, indices = blocks.compacted(blocks_in(self._state))
        search = metrics.pack_for_export(self._metric, rows)

        def renumbering(queries: Tensor, k: int, kth_only: bool, at_most: float) -> tuple[Tensor, Tensor | None]:
            costs, places = search(queries, k, kth_only, at_most)
            return costs, None if kth_only else renumbered(places, indices)

        return renumbering

    def _prepare(self) -> None:
        self.pack()

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return self._metric

    @property
    def rows(self) -> Tensor:
        """The (N, D) rows by index, which must not be written to. A changed bank's are a copy, with NaN if removed."""
        state = self._state
        if "indices" not in state:
            return lend(state["rows"])
        rows = state["rows"].new_full((self._end(), state["rows"].shape[1]), torch.nan)
        for chunk in (chunk for block in blocks_in(state) for chunk in block.chunks()):
            rows[chunk.indices] = chunk.rows
        return rows

    def __len__(self) -> int:
        return self._state["rows"].shape[0] if self._size is None else self._size

    def kth_distance(self, queries: Array, k: int, *, at_most: float | None = None) -> Tensor:
        """Measures each query's distance to its k-th nearest row, which is quicker than `topk`.

        Args:
            queries: The (Q, D) queries, on any device.
            k: The number of neighbours.
            at_most: A distance in the result's units, so squared for "l2". The result is exactly the lesser of its
                float32 value and the k-th distance, and a query that is far from every row costs less.

        Returns:
            The (Q,) distances in the bank's metric, or for "ip" the k-th greatest products.

        Raises:
            ValueError: If `queries` has another shape, `k` is not between 1 and the bank's size, or `at_most` is
                negative, NaN, or given for "ip".
        """
        return self._search(queries, k, True, at_most)[0][:, 0]

    def topk(self, queries: Array, k: int, *, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        """Finds each query's k nearest rows.

        Args:
            queries: The (Q, D) queries, on any device.
            k: The number of neighbours.
            at_most: A distance in the result's units. A neighbour beyond it gets this distance and the index −1.

        Returns:
            The (Q, k) values of the bank's metric, the best first, and the rows' indices. Ties go to the lower index.

        Raises:
            ValueError: If `queries` has another shape, `k` is not between 1 and the bank's size, or `at_most` is
                negative, NaN, or given for "ip".
        """
        return self._search(queries, k, False, at_most)

    def neighbours(self, k: int, *, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        """Finds each row's k nearest other rows. A duplicate of a row is another row.

        Args:
            k: The number of neighbours.
            at_most: As in `topk`.

        Returns:
            What `topk` returns, with one line for each of `rows`. A removed row's has NaN and −1.

        Raises:
            ValueError: If `k` is not between 1 and one less than the bank's size, or `topk` refuses `at_most`.
        """
        k = _checked_k(k, len(self) - 1, "the number of other rows")
        found = [self.topk(part, k + 1, at_most=at_most) for part in self.rows.split(_QUERIES_AT_ONCE)]
        return _without_own(*(torch.cat(parts) for parts in zip(*found, strict=True)))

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
        k, radius = _checked_k(k, len(self), "the bank's size"), as_radius(at_most)
        queries = as_batch(queries, "queries", self._state["rows"].shape[1:])
        if self._metric != "ip":
            return self._kernel(queries.device)(queries, k, kth_only, radius)
        if at_most is not None:
            raise ValueError('at_most limits a distance, and metric="ip" has none')
        costs, indices = self._kernel(queries.device)(queries, k, kth_only, radius)
        return (0 - costs).float(), indices  # which, unlike a negation, leaves no −0


def _checked_k(k: Any, most: int, what: str) -> int:
    if getattr(k, "ndim", 0) > 1:
        raise TypeError(f"k must be an integer, not an array of shape {tuple(k.shape)}: the queries come first")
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
