"""A bank that has gained or lost rows: a few blocks of them, each packed by itself, and searched as one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.ops.knn.merging import Found, Search, answer, best_of, finish_packing, renumbered
from trajkern.ops.precision import in_chunks
from trajkern.ops.rows import collected
from trajkern.ops.streams import reading

# Each block is over this many times as long as the next, so a row is packed again a logarithmic number of times.
_RATIO = 2
# Packing this many rows again costs less than searching a further block for long.
_SHORTEST = 1024
# A block is packed again without its removed rows once they are this share of it.
_MOST_REMOVED = 0.25
_MORE_CANDIDATES = 8


class Block(NamedTuple):
    rows: Tensor
    indices: Tensor
    """Each row's index in the bank, or −1 once it is removed. They ascend, from one block to the next too."""

    @property
    def size(self) -> int:
        """The number of rows that are not removed."""
        return int((self.indices >= 0).sum())

    def chunks(self) -> Iterator["Block"]:
        """Yields the rows that are not removed, in small copies, since a large block is in a file."""
        for places in in_chunks((self.indices >= 0).nonzero()[:, 0], self.rows.shape[1]):
            yield Block(self.rows[places], self.indices[places])


def prefix_of(number: int) -> str:
    """Returns how the names of a block's tensors begin."""
    return f"{number}." if number else ""


def blocks_in(state: Mapping[str, Tensor]) -> list[Block]:
    if "indices" not in state:
        return [Block(state["rows"], torch.arange(len(state["rows"]), device=state["rows"].device))]
    prefixes = map(prefix_of, range(len(state) // 2))
    return [Block(state[f"{prefix}rows"], state[f"{prefix}indices"]) for prefix in prefixes]


def state_of(blocks: Sequence[Block]) -> dict[str, Tensor]:
    return {prefix_of(number) + key: x for number, block in enumerate(blocks) for key, x in block._asdict().items()}


def compacted(blocks: Sequence[Block]) -> Block:
    """Returns one block of the rows that are not removed, of which there must be some."""
    indices = torch.cat([block.indices for block in blocks])
    return Block(collected(chunk.rows for block in blocks for chunk in block.chunks()), indices[indices >= 0])


def with_block(blocks: Sequence[Block], new: Block) -> list[Block]:
    """Appends a block, and joins it with those before it that are not much longer."""
    kept, joining, count = list(blocks), [new], len(new.rows)
    while kept and (size := kept[-1].size) <= max(_SHORTEST, _RATIO * count):
        joining.insert(0, kept.pop())
        count += size
    return [*kept, new if len(joining) == 1 else compacted(joining)]


def without_rows(blocks: Sequence[Block], indices: Tensor) -> list[Block]:
    """Removes the rows with these distinct indices, none of which is negative."""
    marked = [Block(rows, own.masked_fill(torch.isin(own, indices), -1)) for rows, own in blocks]
    if sum(before.size - after.size for before, after in zip(blocks, marked, strict=True)) < len(indices):
        absent = indices[~torch.isin(indices, torch.cat([block.indices for block in blocks]))]
        raise IndexError(f"row {int(absent[0])} was removed before")
    left = [
        block if block.size > (1 - _MOST_REMOVED) * len(block.rows) else compacted([block])
        for block in marked
        if block.size
    ]
    # An empty bank keeps its width and dtype in one removed row of zeros.
    return left or [Block(torch.zeros_like(marked[0].rows[:1]), marked[0].indices[:1].clone())]


class BlockSearch:
    """This search asks each block for a few more rows than it needs, and again for more if too many were removed."""

    def __init__(self, blocks: Sequence[Block], searches: Sequence[Search], device: torch.device) -> None:
        self.searches = list(searches)
        self._indices = [block.indices.to(device) for block in blocks]
        self._sizes = [block.size for block in blocks]
        self._hold = reading(lambda queries: None, *self._indices)

    def pack(self) -> None:
        for search in self.searches:
            finish_packing(search)

    def __call__(
        self, queries: Tensor, k: int, kth_only: bool, at_most: float = math.inf
    ) -> tuple[Tensor, Tensor | None]:
        if k > sum(self._sizes):  # another thread has just removed rows
            raise ValueError(f"k = {k} must be between 1 and the bank's size, {sum(self._sizes)} rows")
        self._hold(queries)
        spare = k // 2 + _MORE_CANDIDATES
        found = [
            self._search(number, queries, min(k, size), at_most, spare)
            for number, size in enumerate(self._sizes)
            if size
        ]
        return answer(*(found[0] if len(found) == 1 else best_of(found, k)), kth_only)

    def _search(self, number: int, queries: Tensor, k: int, at_most: float, spare: int) -> Found:
        removed = len(self._indices[number]) - self._sizes[number]
        costs, places = self.searches[number](queries, k + min(spare, removed), False, at_most)
        indices = renumbered(places, self._indices[number])
        if not removed:
            return costs, indices
        gone = (indices < 0) & (places >= 0)
        costs, indices = best_of([(costs.masked_fill(gone, at_most), indices)], k)
        if spare < removed:
            if queries.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a bank with many removed rows waits for the GPU, so a CUDA graph cannot capture it")
            short, spare = (gone.sum(1) > spare).nonzero()[:, 0], _MORE_CANDIDATES * spare
            for part in in_chunks(short, k + spare) if len(short) else ():
                costs[part], indices[part] = self._search(number, queries[part], k, at_most, spare)
        return costs, indices


def searches_in(search: Search) -> list[Search]:
    """Returns the search of each block of a bank, given the bank's."""
    return search.searches if isinstance(search, BlockSearch) else [search]
