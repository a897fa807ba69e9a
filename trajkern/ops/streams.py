"""Keeps an op's packed tensors from being reused while another CUDA stream may still be reading them.

Torch's allocator gives a freed tensor's memory straight back to the stream that made it, unless it has been told of
the other streams.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def current_stream(index: int) -> int:
    # The public call builds a Stream object, which takes about as long as a launch.
    return torch._C._cuda_getCurrentRawStream(index)


class HeldTensors:
    """Keeps the tensors of one device that live as long as a kernel does."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = list(tensors)
        self._streams: set[int] = set()

    def use_on(self, stream: int) -> int:
        """Tells the allocator of `stream`, which must be the current one, if it is new. Returns `stream`."""
        if stream not in self._streams:
            for tensor in self.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            self._streams.add(stream)
        return stream


def reading(function: Callable[..., Any], *tensors: Tensor | None) -> Callable[..., Any]:
    """Returns `function`, which reads `tensors`, in a form that can be called on any stream."""
    held = HeldTensors(*(tensor for tensor in tensors if tensor is not None))
    device = held.tensors[0].device
    if device.type != "cuda":
        return function

    def call(*arguments: Any) -> Any:
        held.use_on(current_stream(device.index))
        return function(*arguments)

    return call
