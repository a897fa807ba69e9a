"""The `fused` decorator."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_compiling

from trajkern.ops import backend
from trajkern.ops.formula.trace import trace

Method = TypeVar("Method", bound=Callable[..., tuple[Tensor, ...]])

backend.OPS.append("formula")


class _Kernels(dict[Any, backend.Kernel]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Kernels, ()  # a copy traces for itself


def fused(method: Method) -> Method:
    """Makes one kernel of a method that treats each row of its tensors alone, and returns a tuple of tensors.

    The method is traced once for each device and each set of widths, dtypes and other arguments. Its tensors are (N,)
    or (N, width), on one device, and `trace.Placeholder` lists what it may do with them. Whatever else it reads is
    taken as a constant, until `forget_traces`. The kernel computes in float64, except where the method asks for
    float32, and its results have no gradient. Inside `torch.compile` and `torch.export` the method runs as written.

    Args:
        method: The method to trace. This function is meant to be its decorator.

    Returns:
        A method with the same arguments and results, which runs the kernel.
    """

    @wraps(method)
    def call(owner: Any, *arguments: Any) -> tuple[Tensor, ...]:
        if is_compiling():
            return method(owner, *arguments)
        key: list[Any] = [method]
        tensors = []
        for x in arguments:
            if isinstance(x, Tensor):
                key.append((x.shape[1:], x.dtype, x.device))
                tensors.append(x.contiguous() if x.stride(-1) != 1 and x.ndim == 2 else x)
            else:
                key.append(x)
        kernels = vars(owner).get("_traces") or vars(owner).setdefault("_traces", _Kernels())
        if (kernel := kernels.get(signature := tuple(key))) is None:
            kernel = kernels[signature] = _pack(partial(method, owner), arguments, tensors)
        return kernel(*tensors)

    return cast(Method, call)


def forget_traces(owner: Any) -> None:
    """Lets the fused methods of `owner` see a change in the tensors that they read from it."""
    vars(owner)["_traces"] = _Kernels()


def _pack(function: Callable[..., Any], arguments: tuple[Any, ...], tensors: list[Tensor]) -> backend.Kernel:
    device, *others = {x.device for x in tensors}
    if others:
        raise ValueError(f"a fused formula needs its tensors on one device, not on {device} and {others[0]}")
    backend.check_not_capturing(device)
    state: dict[str, Any] = {"program": trace(function, arguments, device)}
    return backend.pack("formula", state, device)
