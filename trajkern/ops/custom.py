"""The kernels as torch custom ops, which is what a call becomes inside `torch.compile`.

A packed op is no tensor, so the graph names it by a number that is valid in this process.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_ops: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = count(2)  # the compiler treats 0 and 1 as special


def new_handle(op: Any) -> int:
    _ops[handle := next(_handles)] = op
    return handle


def _op(handle: int, kernel_name: str) -> Any:
    op = _ops.get(handle)
    if op is None or op.kernel_name != kernel_name:
        raise RuntimeError(f"the {kernel_name} op that this graph calls does not exist in this process")
    return op


# torch 2.6 infers no schema from `list[Tensor]`.
@torch.library.custom_op(
    "trajkern::knn", mutates_args=(), schema="(Tensor queries, SymInt handle, SymInt k, bool kth_only) -> Tensor[]"
)
def knn(queries: Tensor, handle: int, k: int, kth_only: bool) -> list[Tensor]:
    distances, indices = _op(handle, "knn").run(queries, k, kth_only)
    return [distances.contiguous()] if kth_only else [distances.contiguous(), indices.contiguous()]


@knn.register_fake
def _knn_shapes(queries: Tensor, handle: int, k: int, kth_only: bool) -> list[Tensor]:
    distances = queries.new_empty((queries.shape[0], 1 if kth_only else k), dtype=torch.float32)
    return [distances] if kth_only else [distances, torch.empty_like(distances, dtype=torch.int64)]


@torch.library.custom_op(
    "trajkern::mahalanobis", mutates_args=(), schema="(Tensor x, SymInt handle, bool with_background) -> Tensor[]"
)
def mahalanobis(x: Tensor, handle: int, with_background: bool) -> list[Tensor]:
    # Copies, as a back end may return views of one buffer, and an op's results must not share memory.
    return [result.clone() for result in _op(handle, "mahalanobis").run(x, with_background)]


@mahalanobis.register_fake
def _mahalanobis_shapes(x: Tensor, handle: int, with_background: bool) -> list[Tensor]:
    dtypes = (torch.float32, torch.int64, torch.float32)[: 2 + with_background]
    return [x.new_empty(x.shape[:1], dtype=dtype) for dtype in dtypes]


@torch.library.custom_op("trajkern::surprise", mutates_args=())
def surprise(states: Tensor, classes: Tensor, handle: int) -> Tensor:
    return _op(handle, "surprise").run(states, classes).contiguous()


@surprise.register_fake
def _surprise_shapes(states: Tensor, classes: Tensor, handle: int) -> Tensor:
    return states.new_empty((states.shape[0], states.shape[1] - 1), dtype=torch.float32)
