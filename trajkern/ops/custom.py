"""Lets a torch custom op, which is what a call becomes inside `torch.compile`, find its packed op.

A packed op is no tensor, so the graph names it by a number that is valid in this process.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

_ops: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = count(2)  # the compiler treats 0 and 1 as special


def new_handle(op: Any) -> int:
    _ops[handle := next(_handles)] = op
    return handle


def packed_op(handle: int, kernel_name: str) -> Any:
    op = _ops.get(handle)
    if op is None or op.kernel_name != kernel_name:
        raise RuntimeError(f"the {kernel_name} op that this graph calls does not exist in this process")
    return op
