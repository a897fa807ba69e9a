"""Each thread's current device and streams. Work is done at once, so a stream is busy only after `sleep`."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stand_in import waits

DEVICES = (torch.device("cuda", 0), torch.device("cuda", 1))

# Above every address, so that a launcher's argument cannot be mistaken for a stream.
_handles = itertools.count(1 << 62)
by_handle: dict[int, "Stream"] = {}


class _Current(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}


_current = _Current()


def index_of(device: Any = None) -> int:
    """The index of a CUDA device in any of torch's spellings. Without one, it is the current device's."""
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    if device is None:
        return _current.device
    if not 0 <= device < len(DEVICES):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def current_device() -> int:
    return _current.device


def set_device(device: Any) -> None:
    _current.device = index_of(device)


class DeviceGuard:
    """Stands in for `torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self._index = index_of(None if device == -1 else device)

    def __enter__(self) -> None:
        self._previous, _current.device = _current.device, self._index

    def __exit__(self, *_: object) -> None:
        _current.device = self._previous


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, *, is_default: bool = False) -> None:
        self.device_index = index_of(device)
        self.device = DEVICES[self.device_index]
        self.cuda_stream = self.stream_id = 0 if is_default else next(_handles)
        self.busy = self.capturing = False
        if not is_default:
            by_handle[self.cuda_stream] = self

    def query(self) -> bool:
        return not self.busy

    def is_capturing(self) -> bool:
        return self.capturing

    def synchronize(self) -> None:
        waits.report("Stream.synchronize")
        self.busy = False

    def wait_stream(self, other: "Stream") -> None:
        self.busy |= other.busy

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def __repr__(self) -> str:
        return f"<stand-in stream {self.cuda_stream:#x} on {self.device}>"


class Event:
    """Its times are the host's."""

    def __init__(self, enable_timing: bool = False, **_: bool) -> None:
        self._stream: Stream | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._stream, self._seconds = stream or current_stream(), time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        if self._stream:
            (stream or current_stream()).wait_stream(self._stream)

    def query(self) -> bool:
        return self._stream is None or self._stream.query()

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._seconds - self._seconds)


_defaults = [Stream(device, is_default=True) for device in DEVICES]


def default_stream(device: Any = None) -> Stream:
    return _defaults[index_of(device)]


def current_stream(device: Any = None) -> Stream:
    index = index_of(device)
    return _current.streams.get(index, _defaults[index])


def set_stream(stream: Stream) -> None:
    _current.device, _current.streams[stream.device_index] = stream.device_index, stream


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    """Stands in for `torch.cuda.stream`, which selects the stream's device too."""
    stream = stream or current_stream()
    previous = current_stream(stream.device)
    with DeviceGuard(stream.device):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous)


def sleep(cycles: int) -> None:
    """The current stream stays busy until the host waits for it."""
    current_stream().busy = True


def wait_for(device: torch.device, cause: str) -> None:
    """The host waits for the device's current stream."""
    waits.report(cause)
    current_stream(device).busy = False


def synchronize(device: Any = None) -> None:
    waits.report("synchronize")
    index = index_of(device)
    for stream in (*_defaults, *by_handle.values()):
        if stream.device_index == index:
            stream.busy = False
