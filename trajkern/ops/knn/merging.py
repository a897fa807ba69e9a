"""Combines the answers of several searches. A lower cost is better, and the index −1 stands for no row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Search = Callable[..., Any]
"""It takes the queries, `k`, `kth_only` and `at_most`, as a kernel does, and returns the costs and the indices."""
Found = tuple[Tensor, Tensor]

_LAST = torch.iinfo(torch.int64).max


def best_of(found: Sequence[Found], k: int) -> Found:
    """Returns each query's k lowest costs and their indices. Ties go to the lower index, and to a row before none."""
    costs, indices = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    by_index = indices.masked_fill(indices < 0, _LAST).argsort(dim=1)
    costs, order = costs.gather(1, by_index).sort(dim=1, stable=True)
    return costs[:, :k].contiguous(), indices.gather(1, by_index.gather(1, order[:, :k]))


def renumbered(places: Tensor, indices: Tensor) -> Tensor:
    """Turns places among some rows into those rows' `indices`."""
    return indices[places].masked_fill_(places < 0, -1)


def answer(costs: Tensor, indices: Tensor, kth_only: bool) -> tuple[Tensor, Tensor | None]:
    return (costs[:, -1:].contiguous(), None) if kth_only else (costs, indices)


def finish_packing(search: Search) -> None:
    """Builds what a search would otherwise leave to a later call."""
    if pack := getattr(search, "pack", None):
        pack()
