"""Temporary storage for tensors and activations that may not fit in memory."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations, arguments_of, map_nested
from trajkern.io.atomic import FilePath

_BYTES_IN_MEMORY = 1 << 27


class Slot(NamedTuple):
    """A slot says where a tensor is in a `TensorStore`, and how to read it back."""

    offset: int
    capacity: int
    shape: tuple[int, ...]
    dtype: np.dtype


class TensorStore:
    """This store keeps tensors in a temporary file, which has no name and is deleted with the store.

    Args:
        bytes_in_memory: The size up to which the store stays in memory and creates no file.
        directory: The folder of the file, which is `TMPDIR` by default.
    """

    def __init__(self, bytes_in_memory: int = 0, directory: FilePath | None = None) -> None:
        open_file: Any = partial(SpooledTemporaryFile, bytes_in_memory) if bytes_in_memory else TemporaryFile
        self._file: IO[bytes] = open_file(dir=directory)
        self.close = weakref.finalize(self, self._file.close)
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)  # by capacity

    def put(self, tensor: Tensor) -> Slot:
        """Writes a copy of the tensor to the smallest removed slot that holds it, or else to the end of the file."""
        array = tensor.cpu().contiguous().numpy()
        free = [capacity for capacity, offsets in self._free_offsets.items() if offsets and capacity >= array.nbytes]
        capacity = min(free, default=array.nbytes)
        offset = self._file.seek(self._free_offsets[capacity].pop()) if free else self._file.seek(0, os.SEEK_END)
        self._file.write(array.reshape(-1).data)
        return Slot(offset, capacity, array.shape, array.dtype)

    def get(self, slot: Slot) -> Tensor:
        """Returns a copy of the slot's tensor, on the CPU."""
        array = np.empty(slot.shape, slot.dtype)
        self._file.seek(slot.offset)
        array.reshape(-1)[:] = np.frombuffer(self._file.read(array.nbytes), slot.dtype)
        return torch.from_numpy(array)

    def remove(self, slot: Slot) -> None:
        """Frees the slot for a later `put`, so that the file grows only with what is kept."""
        self._free_offsets[slot.capacity].append(slot.offset)

    def mapped(self, dtype: torch.dtype) -> Tensor:
        """Returns the whole file as one flat tensor, which is mapped rather than read, and outlives the store."""
        self._file.flush()
        return torch.from_numpy(np.memmap(self._file, np.uint8, "r+")).view(dtype)


class ActivationStore:
    """This store keeps chunks of activations for a later pass, in memory up to 128 MiB and on disk beyond that.

    Iterating over it, which can be done any number of times, yields the chunks that were added, on the CPU.
    `rows` counts their rows.
    """

    def __init__(self, chunks: Iterable[Activations] = ()) -> None:
        self._tensors = TensorStore(_BYTES_IN_MEMORY)
        self._chunks: list[dict[str, Any]] = []
        self.rows = 0
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: Activations) -> None:
        # Labels that are not integers are NumPy arrays, which stay in memory.
        fields = map_nested(lambda x: self._tensors.put(x) if isinstance(x, Tensor) else x, arguments_of(chunk))
        self._chunks.append(fields)
        self.rows += len(chunk)

    def __iter__(self) -> Iterator[Activations]:
        for fields in self._chunks:
            yield Activations(**map_nested(lambda x: self._tensors.get(x) if isinstance(x, Slot) else x, fields))
