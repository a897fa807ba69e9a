"""Packs `LinearSurprise` for the CUDA kernel."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, float64, uint8

from trajkern.ops import _cuda
from trajkern.ops.cuda import CudaKernel, padded
from trajkern.ops.linear_surprise.layout import matrices_in
from trajkern.ops.self_check import WIDTH, SelfCheck


class CudaLinearSurprise(CudaKernel):
    def __init__(self, routes: Tensor, weights: Tensor, variance: Tensor, widths: Tensor) -> None:
        super().__init__(routes)
        sizes = widths.tolist()
        self._transitions = len(sizes) - 1
        matrices = [padded(matrix).flatten() for matrix in matrices_in(weights, widths)]
        pitches = [size + -size % (_cuda.SLICE_BYTES // 4) for size in sizes]
        starts = (accumulate(counts[:-1], initial=0) for counts in (sizes, pitches, [0, *map(len, matrices)]))
        blocks = torch.tensor(list(zip(sizes, *starts, strict=True)), device=routes.device)  # as `PathBlock` in C++
        self._native = _cuda.LinearSurprise(
            *(self._index, len(routes), len(sizes), max(sizes[1:]), sum(sizes), sum(pitches), routes.dtype is float64),
            *self._hold(routes, blocks, torch.cat(matrices), variance.double().rsqrt().float()),
        )

    def __call__(self, paths: Tensor, classes: Tensor) -> Tensor:
        batch, native = paths.shape[0], self._native
        terms = self._empty(batch, self._transitions)
        workspace = self._empty(native.workspace_bytes(batch), dtype=uint8)
        native.run(
            *(paths.data_ptr(), paths.dtype is float64, classes.data_ptr(), batch, terms.data_ptr()),
            *(workspace.data_ptr(), self.tile, self._stream()),
        )
        return terms


pack = CudaLinearSurprise


def self_check(check: SelfCheck) -> None:
    draw, widths = check.draw, [WIDTH, 24, 70]
    check.pack(
        routes=draw(3, sum(widths)),
        weights=draw(sum(before * after for before, after in pairwise(widths))),
        variance=draw(sum(widths[1:])).exp(),
        widths=torch.tensor(widths, device="cpu"),
    )
    check.compare(draw(9, sum(widths)), torch.arange(9, device="cpu") % 3, every_tile=True)
