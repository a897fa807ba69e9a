"""Captures operators and kernel launches, and replays them on the same memory without the Python around them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stand_in import streams, waits
from stand_in.memory import storage_of, tensors_in


class _Capturing(threading.local):
    graph: "Graph | None" = None


_capturing = _Capturing()


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []

    def add_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return
        # Aliases keep today's shapes, whatever later happens to the tensors themselves.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs, tensors_in([result])))

        def step() -> None:
            for output, value in zip(outputs, tensors_in([operator(*args, **kwargs)]), strict=True):
                if storage_of(output) is not storage_of(value):
                    output.copy_(value)

        self.steps.append(step)

    def replay(self) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for step in self.steps:
                step()


def captured_graph() -> Graph | None:
    return _capturing.graph


def is_capturing() -> bool:
    return _capturing.graph is not None


@contextmanager
def capture(graph: Graph, pool: Any = None, stream: streams.Stream | None = None, **_: Any) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    streams.synchronize()
    stream = stream or streams.Stream()
    with streams.on_stream(stream), waits.forbidden("operation not permitted when stream is capturing"):
        _capturing.graph, stream.capturing = graph, True
        try:
            yield
        finally:
            _capturing.graph, stream.capturing = None, False
