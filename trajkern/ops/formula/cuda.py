"""Packs a formula for the CUDA kernel."""

import torch
from torch import Tensor, uint8

from trajkern.ops import _cuda
from trajkern.ops.cuda import CudaKernel
from trajkern.ops.formula.program import DTYPES, Program
from trajkern.ops.formula.trace import trace
from trajkern.ops.self_check import WIDTH, SelfCheck


class CudaFormula(CudaKernel):
    def __init__(self, program: Program) -> None:
        super().__init__(program.code)
        code, constants, *_ = self._hold(program.code, program.constants, *program.tables)
        self._program, self._native = program, (self._index, code, len(program.code), constants, program.scratch_size)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        batch, program = inputs[0].shape[0], self._program
        if any(x.shape[0] != batch for x in inputs):
            raise ValueError("a formula's inputs must have the same number of rows")
        outputs = tuple(self._empty(batch, *shape, dtype=dtype) for shape, dtype in program.outputs)
        arrays: list[int] = []
        for x in (*inputs, *outputs, *program.tables):
            arrays += x.data_ptr(), x.shape[0], x.stride(0), DTYPES.index(x.dtype)
        workspace = self._empty(_cuda.formula_workspace_bytes(program.scratch_size, batch), dtype=uint8)
        _cuda.run_formula(*self._native, batch, workspace.data_ptr(), self._stream(), *arrays)
        return outputs


pack = CudaFormula


def self_check(check: SelfCheck) -> None:
    table, levels = check.draw(3, 4 * WIDTH), check.draw(50).sort().values

    def everything(x: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        gaps = (x - table.index_select(0, rows)).abs().float()
        top = gaps.topk(40, sorted=False).values.log().clamp_min(1).clamp_max(1.5).sum(1)
        columns = torch.stack([top, gaps.log1p().sqrt().mean(1), (-gaps).exp().amax(1)], 1).nan_to_num(0, 0, 0)
        return columns, torch.searchsorted(levels, x[:, 1], right=True), x[:, 0] <= 0

    arguments = check.draw(5, 4 * WIDTH), torch.arange(5, device="cpu") % 3
    check.pack(program=trace(everything, arguments, table.device))
    check.compare(*arguments)
