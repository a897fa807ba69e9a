"""Runs a formula's program in plain torch, in float64."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trajkern.ops.formula.program import Operation, Program
from trajkern.ops.precision import wide
from trajkern.ops.streams import reading

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum")},
    "at_most": torch.le,
    "finite_or": lambda a, b: a.where(a.isfinite(), b),
    "count_at_most": lambda a, b: torch.searchsorted(a.contiguous(), b.contiguous(), right=True),
    "join": lambda a, b: torch.cat([a, b], 1),
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in ("abs", "sqrt", "log", "log1p", "exp")},
    "round": Tensor.float,
    "sum": lambda a: a.sum(1, keepdim=True),
    "largest": lambda a: a.amax(1, keepdim=True),
}


def pack(program: Program) -> Callable[..., Any]:
    code: list[Any] = [(Operation(operation).name, *rest) for operation, *rest in program.code.tolist()]

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = [inputs[0].new_empty(len(inputs[0]), *shape, dtype=dtype) for shape, dtype in program.outputs]
        arrays = [x if x.ndim == 2 else x[:, None] for x in (*inputs, *outputs, *program.tables)]
        scratch: dict[int, Tensor] = {}

        def at(offset: int, width: int) -> Tensor:
            return scratch[offset] if offset >= 0 else program.constants[~offset : ~offset + width]

        for name, index, out, width, *operands in code:
            a, b = at(*operands[:2]), at(*operands[2:])
            if name == "load":
                result = arrays[index].detach()
            elif name == "gather":
                known = (a >= 0) & (a < len(arrays[index]))
                result = wide(arrays[index][a.where(known, 0)[:, 0].long()]).where(known, math.nan)
            elif name == "store":
                arrays[index].copy_(a)
                continue
            elif name == "slice":
                result = a[:, index : index + width]
            elif name == "top":
                result = a.topk(width).values
            else:
                result = _BINARY[name](a, b) if name in _BINARY else _UNARY[name](a)
            scratch[out] = wide(result)
        return tuple(outputs)

    return reading(run, program.constants, *program.tables)
