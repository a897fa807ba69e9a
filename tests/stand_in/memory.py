"""Marks the storages that are on a device, and keeps count of their bytes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from stand_in.streams import Stream, index_of

CPU = torch.device("cpu")
TOTAL_BYTES = 16 << 30

_allocated: Counter[int] = Counter()
_peak: Counter[int] = Counter()
_addressed: WeakSet[UntypedStorage] = WeakSet()


class Allocation:
    """It is an attribute of its storage, so views share it and it ends when the memory is freed."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self._size, self._allocated = device, size, _allocated
        self.streams: set[Stream] = set()
        _allocated[device.index] += size
        _peak[device.index] = max(_peak[device.index], _allocated[device.index])

    def __del__(self) -> None:
        self._allocated[self.device.index] -= self._size


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # a sparse tensor, for one, has none
        return None


def allocation_of(tensor: Tensor) -> Allocation | None:
    return getattr(storage_of(tensor), "allocation", None)


def device_of_storage(storage: UntypedStorage | None) -> torch.device:
    allocation = getattr(storage, "allocation", None)
    return CPU if allocation is None else allocation.device


def device_of(tensor: Tensor) -> torch.device:
    return device_of_storage(storage_of(tensor))


def place(tensor: Tensor, device: torch.device, host_inputs: Iterable[Tensor] = ()) -> None:
    """Puts a result on `device`, unless it is already on one or is a view of one of `host_inputs`."""
    storage = storage_of(tensor)
    if storage is None or device == CPU or hasattr(storage, "allocation"):
        return
    if not any(storage is storage_of(other) for other in host_inputs):
        storage.allocation = Allocation(device, storage.nbytes())


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def address_of(tensor: Tensor) -> int:
    """Stands in for `data_ptr`, and remembers the storage for `storages_at`."""
    _addressed.add(tensor.untyped_storage())
    return tensor.data_ptr()


def storages_at(numbers: list[int]) -> list[UntypedStorage]:
    """The storages, among those whose address was taken, that any of `numbers` points into."""
    spans = [(storage, storage.data_ptr(), storage.nbytes()) for storage in _addressed.copy()]
    return [storage for storage, start, size in spans if any(0 <= number - start < size for number in numbers)]


def recorded_streams(tensor: Tensor) -> set[Stream]:
    """The streams that `record_stream` was given, for this tensor or another that shares its memory."""
    if (allocation := allocation_of(tensor)) is None:
        raise ValueError("this tensor is not on the stand-in device")
    return set(allocation.streams)


def memory_allocated(device: Any = None) -> int:
    """The bytes of live tensors. What an operator or the backward pass uses inside itself is not counted."""
    return _allocated[index_of(device)]


def max_memory_allocated(device: Any = None) -> int:
    return _peak[index_of(device)]


def reset_peak_memory_stats(device: Any = None) -> None:
    _peak[index_of(device)] = memory_allocated(device)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return TOTAL_BYTES - memory_allocated(device), TOTAL_BYTES
