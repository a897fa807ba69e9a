"""The tensors of a saved bank. docs/reference/file-format.md lists them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.core.tensors import as_dense_tensor
from trajkern.io import storage
from trajkern.ops.base import lend
from trajkern.ops.inputs import as_filled, check_finite
from trajkern.ops.knn.blocks import Block, blocks_in, compacted, prefix_of, state_of
from trajkern.ops.knn.merging import Search
from trajkern.ops.knn.metrics import METRICS
from trajkern.ops.rows import joined


class SavedBank(NamedTuple):
    state: dict[str, Tensor]
    """The rows, and once the bank has changed, each block's rows and indices."""
    metric: str
    next_index: int | None
    """It is None for a bank that has never changed."""
    packed: Sequence[dict[str, Tensor]]
    """The packed index of each block, which may be empty."""


def is_large(rows: Tensor) -> bool:
    return rows.nbytes >= storage.MAPPED_BYTES


def packed_index(rows: Tensor, search: Search) -> dict[str, Tensor]:
    """Returns the index of large rows that are searched on the CPU by Euclidean distance, and else nothing."""
    if not (is_large(rows) and hasattr(search, "index") and hasattr(search, "pack")):
        return {}
    search.pack()
    return search.index._asdict()


def dump(bank: SavedBank) -> dict[str, Tensor]:
    tensors = dict(bank.state)
    if bank.next_index is not None:
        tensors = state_of([_without_removed_rows(block) for block in blocks_in(bank.state)])
        tensors["next_index"] = torch.tensor([bank.next_index], device="cpu")
    if bank.metric != "l2":
        tensors["metric"] = torch.tensor([METRICS.index(bank.metric)], device="cpu")
    for number, index in enumerate(bank.packed):
        tensors |= {f"{prefix_of(number)}index.{key}": part for key, part in index.items()}
    return {name: lend(tensor) for name, tensor in tensors.items()}


def _without_removed_rows(block: Block) -> Block:
    return compacted([block]) if 0 < block.size < len(block.rows) and not is_large(block.rows) else block


def restore(saved: Mapping[str, Tensor]) -> SavedBank:
    """Checks and copies the tensors. Large rows are used where they are, and are not read if they have their index."""
    left = dict(saved)
    metric = METRICS[_number(left.pop("metric"), "metric", len(METRICS))] if "metric" in left else "l2"
    next_index = _number(left.pop("next_index"), "next_index", 1 << 62) if "next_index" in left else None
    state: dict[str, Tensor] = {}
    packed: list[dict[str, Tensor]] = []
    while not packed or (next_index is not None and f"{prefix_of(len(packed))}rows" in left):
        prefix = prefix_of(len(packed))
        names = [name for name in left if name.startswith(f"{prefix}index.") and metric == "l2"]
        packed.append({name.rpartition(".")[2]: joined([as_dense_tensor(left.pop(name), name)]) for name in names})
        rows = as_filled(left.pop(f"{prefix}rows"), "the bank", ("N", state["rows"].shape[1] if state else "D"))
        if not (is_large(rows) and packed[-1]):
            check_finite(rows, "the bank")
        state[f"{prefix}rows"] = rows if is_large(rows) else joined([rows])
        if next_index is not None:
            state[f"{prefix}indices"] = as_dense_tensor(left.pop(f"{prefix}indices"), "the indices").clone()
    if left:
        raise ValueError(f"a saved bank has no tensor {next(iter(left))!r}")
    if next_index is not None:
        _check_blocks(blocks_in(state), next_index)
    return SavedBank(state, metric, next_index, packed)


def _number(tensor: Tensor, name: str, end: int) -> int:
    if tensor.shape != (1,) or tensor.dtype is not torch.int64 or not 0 <= int(tensor) < end:
        raise ValueError(f"a saved bank's {name} must be one integer from 0 to {end - 1}")
    return int(tensor)


def _check_blocks(blocks: Sequence[Block], next_index: int) -> None:
    for rows, indices in blocks:
        if rows.dtype is not blocks[0].rows.dtype or indices.dtype is not torch.int64 or indices.shape != (len(rows),):
            raise ValueError("a saved bank's blocks must have one dtype, and an int64 index for each row")
    indices = torch.cat([block.indices for block in blocks])
    if indices.min() < -1 or indices.max() >= next_index or (indices[indices >= 0].diff() <= 0).any():
        raise ValueError("a saved bank's indices must ascend, and stay below its next_index")
