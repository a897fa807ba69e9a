"""Gathers a bank's rows in memory, or in a mapped file once they are large."""

import os
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from trajkern.io import storage
from trajkern.io.store import TensorStore
from trajkern.ops.inputs import Array, as_floats, check_finite, in_pieces


def empty_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates through NumPy, which unlike torch asks for huge pages. A scan is a third faster on them."""
    size = int(np.prod(shape)) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def joined(chunks: list[Tensor]) -> Tensor:
    """Returns the chunks as one tensor, which is always a copy."""
    first = chunks[0]
    if not first.is_cpu:
        return torch.cat(chunks)
    result = empty_on_huge_pages((sum(map(len, chunks)), *first.shape[1:]), first.dtype)
    pieces = [piece for chunk in chunks for piece in in_pieces(chunk)]
    for part, piece in zip(result.split(list(map(len, pieces))), pieces, strict=True):
        part.copy_(piece)
    return result


class RowCollector:
    """Gathers copies of (n, D) chunks, in the dtype and on the device of the first. Its file has no name.

    A GPU's large bank passes through the file too, since joining its chunks on the GPU would hold every row twice.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        self._directory = directory
        self._chunks: list[Tensor] = []
        self._no_rows: Tensor | None = None
        self._store: TensorStore | None = None
        self._count = 0

    def add(self, chunk: Array) -> None:
        rows = as_floats(chunk, "a chunk of the bank", ("N", "D" if self._no_rows is None else self._no_rows.shape[1]))
        if self._no_rows is None:
            self._no_rows = rows[:0].clone()
        rows = rows.to(self._no_rows, copy=True)
        check_finite(rows, "the bank", first_row=self._count)
        self._chunks.append(rows)
        self._count += len(rows)
        if self._count * rows.shape[1] * rows.element_size() >= storage.MAPPED_BYTES:
            self._spill()

    def rows(self) -> Tensor:
        """Returns all the rows so far, which the caller must not change. More can be added afterwards."""
        if self._no_rows is None or not self._count * self._no_rows.shape[1]:
            raise ValueError("the bank is empty: no chunk held a value")
        if self._store is None:
            self._chunks = [joined(self._chunks)]
            return self._chunks[0]
        return self._store.mapped(self._no_rows.dtype).view(self._count, -1).to(self._no_rows.device)

    def _spill(self) -> None:
        self._store = self._store or TensorStore(directory=self._directory)
        for chunk in self._chunks:
            self._store.put(chunk)
        self._chunks.clear()


def collected(chunks: Iterable[Array], directory: str | os.PathLike[str] | None = None) -> Tensor:
    """Returns the chunks as one tensor, which is in a mapped file if it is large."""
    collector = RowCollector(directory)
    for chunk in chunks:
        collector.add(chunk)
    return collector.rows()
