"""Runs a torch function on a device's tensors, and checks its ATen operators for waits and nondeterminism."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in import graphs, memory, streams, waits
from stand_in.logs import Logs

# From the list in the documentation of torch.use_deterministic_algorithms, those that statistics are likely to use.
_NONDETERMINISTIC = {"aten.median.dim", "aten.nanmedian.dim", "aten.histc.default"}
_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNTAGGED_VIEWS = {"_unsafe_view"}

_logs = Logs[str]()


def launching_operators() -> AbstractContextManager[list[str]]:
    """Gives a list that gains the name of each ATen operator inside the block that would launch a kernel on a GPU."""
    return _logs.listen()


def run_on(
    device: torch.device,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    host_inputs: Sequence[Tensor] = (),
) -> Any:
    """The function's result, with its new tensors on `device`."""
    is_watched = waits.are_watched() or bool(_logs) or torch.are_deterministic_algorithms_enabled()
    follows_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    if follows_autocast or is_watched:
        with ExitStack() as stack:
            if follows_autocast:
                dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
                stack.enter_context(torch.autocast("cpu", dtype, enabled))
            if is_watched:
                stack.enter_context(_Watcher(device, host_inputs))
            result = function(*args, **kwargs)
    else:
        result = function(*args, **kwargs)
    for tensor in memory.tensors_in([result]):
        memory.place(tensor, device, host_inputs)
    return result


class _Watcher(TorchDispatchMode):
    """It sees the waits that a function hides, such as reading a tensor that was passed as a size."""

    def __init__(self, device: torch.device, host_inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._device, self._host = device, [memory.storage_of(tensor) for tensor in host_inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = memory.tensors_in(args)
        if tensors and all(any(memory.storage_of(tensor) is host for host in self._host) for tensor in tensors):
            return operator(*args, **kwargs)
        if str(operator) in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{operator} does not have a deterministic implementation on CUDA")
        value_is_on_gpu = len(tensors) > 2 and memory.allocation_of(tensors[-1]) is not None
        if waits.operator_waits(operator, args, kwargs, value_is_on_gpu):
            streams.wait_for(self._device, operator.overloadpacket.__name__)
        result = operator(*args, **kwargs)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and operator.overloadpacket.__name__ not in _ONLY_ALLOCATE | _UNTAGGED_VIEWS:
            _logs.add(operator.overloadpacket.__name__)
        if graph := graphs.captured_graph():
            graph.add_operator(operator, args, kwargs, result)
        return result
