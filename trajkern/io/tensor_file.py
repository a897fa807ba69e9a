"""Reads a safetensors file, after checking the sizes that it declares. Large tensors are mapped."""

import json
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from trajkern.core.errors import FileFormatError
from trajkern.io.atomic import FilePath

MAX_TENSORS = 100_000
MAX_EMPTY_AXIS = 1 << 24
"""An empty tensor takes no room in the file, whatever its other sizes."""

_LENGTH_BYTES = 8
_OPENING_ATTEMPTS = 10
_MAPPABLE = {"F32": torch.float32, "F64": torch.float64, "I32": torch.int32, "I64": torch.int64}
# Without this flag, as in safetensors' own mapping, Linux refuses a file that is larger than its memory.
_MAP_NORESERVE = 0x4000
_PRIVATE = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}


class TensorFile:
    def __init__(self, path: FilePath, raw: BinaryIO, parsed: Any) -> None:
        self._raw, self._parsed = raw, parsed
        self.header: dict[str, str] = parsed.metadata() or {}
        if (count := len(parsed.keys())) > MAX_TENSORS:
            raise FileFormatError(f"{path} declares {count:,} tensors, over the limit of {MAX_TENSORS:,}")
        self._entries = json.loads(raw.read(int.from_bytes(raw.read(_LENGTH_BYTES), "little")))
        self._data_start = raw.tell()
        self._entries.pop("__metadata__", None)
        self.sizes = {name: e["data_offsets"][1] - e["data_offsets"][0] for name, e in self._entries.items()}
        for name, size in self.sizes.items():
            if not size and max(shape := self._entries[name]["shape"]) > MAX_EMPTY_AXIS:
                raise FileFormatError(f"{path} declares the shape {shape}, over the limit of {MAX_EMPTY_AXIS:,}")

    def shape(self, name: str) -> list[int]:
        return self._entries[name]["shape"]

    def copied(self, name: str) -> Tensor:
        return self._parsed.get_tensor(name)

    def mapped(self, name: str) -> Tensor:
        """Returns a tensor, mapped from the file if its dtype allows. Writing to it leaves the file as it is."""
        entry = self._entries[name]
        if entry["dtype"] not in _MAPPABLE:
            return self.copied(name)
        start, end = (self._data_start + offset for offset in entry["data_offsets"])
        memory = mmap.mmap(self._raw.fileno(), end, **_PRIVATE)
        return torch.frombuffer(memory, dtype=_MAPPABLE[entry["dtype"]], offset=start).view(entry["shape"])


@contextmanager
def opened(path: FilePath) -> Iterator[TensorFile]:
    for _ in range(_OPENING_ATTEMPTS):
        with open(path, "rb") as raw, safe_open(os.fspath(path), framework="pt", backend="pread") as parsed:
            if os.path.samestat(os.fstat(raw.fileno()), os.stat(path)):  # or a save came between the two
                yield TensorFile(path, raw, parsed)
                return
    raise OSError(f"{path} was replaced each time that it was being opened")
