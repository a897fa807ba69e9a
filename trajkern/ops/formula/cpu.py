"""Packs a formula for the CPU kernel, which is the same for every instruction set."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.formula.program import DTYPES, Program

_NUMPY_DTYPES = dict(zip(DTYPES, (np.float32, np.float64, np.int64, np.bool_), strict=True))


def pack(target: str, program: Program) -> Callable[..., Any]:
    code, constants, *tables = (part.numpy() for part in (program.code, program.constants, *program.tables))
    results = [(shape, _NUMPY_DTYPES[dtype]) for shape, dtype in program.outputs]

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        arrays = [x.numpy(force=True) for x in inputs]
        batch = len(arrays[0])
        outputs: list[np.ndarray] = [np.empty((batch, *shape), dtype) for shape, dtype in results]
        _cpu.run_formula(code, constants, program.scratch_size, (*arrays, *outputs, *tables), batch, get_num_threads())
        return tuple(map(from_numpy, outputs))

    return run
