"""Watches the calls into the emulated `_cuda` module, without knowing their signatures."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from stand_in import graphs, memory, streams
from stand_in.logs import Logs

_LOWEST_ADDRESS = 1 << 16


class Launch(NamedTuple):
    """A call into `_cuda` that was given device memory."""

    name: str
    """Such as "Knn.run", or "Knn.__init__"."""
    stream: streams.Stream
    storages: list[UntypedStorage]
    """What its arguments point into. Compare them with `tensor.untyped_storage()` by identity."""


_logs = Logs[Launch]()


def launches() -> AbstractContextManager[list[Launch]]:
    """Gives a list that gains each launch inside the block, in any thread. It keeps their memory alive."""
    return _logs.listen()


def watch_launchers(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and not issubclass(value, BaseException):
            for method, function in list(vars(value).items()):
                if type(function).__name__ == "instancemethod" and (method == "__init__" or method[0] != "_"):
                    setattr(value, method, _watched(f"{name}.{method}", getattr(value, method)))
        elif type(value).__name__ == "builtin_function_or_method":
            setattr(module, name, _watched(name, value))


def _watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [value for value in (*args, *kwargs.values()) if type(value) is int and value >= _LOWEST_ADDRESS]
        if numbers and (storages := memory.storages_at(numbers)):
            launch = Launch(name, _checked_stream(name, _checked_device(name, storages), numbers), storages)
            _logs.add(launch)
            if graph := graphs.captured_graph():
                graph.steps.append(partial(_replay, launch, partial(function, *args, **kwargs)))
        return function(*args, **kwargs)

    return call


def _replay(launch: Launch, call: Callable[[], object]) -> None:
    call()
    _logs.add(launch)


def _checked_device(name: str, storages: list[UntypedStorage]) -> torch.device:
    devices = set(map(memory.device_of_storage, storages))
    if len(devices) > 1 or memory.CPU in devices:
        places = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"CUDA error: an illegal memory access was encountered ({name} got memory on {places})")
    return devices.pop()


def _checked_stream(name: str, device: torch.device, numbers: list[int]) -> streams.Stream:
    current = streams.current_stream(device)
    given = {number for number in numbers if number in streams.by_handle}
    # A constructor may only store its addresses. Anything else that names no stream runs on the default one.
    if not given and not name.endswith(".__init__"):
        given = {0}
    if given - {current.cuda_stream}:
        raise RuntimeError(f"{name} was not launched on the current stream of {device}")
    return current
