"""Packs `Surprise` for the CUDA kernels."""

import torch
from torch import Tensor, float64, uint8

from trajkern.ops import _cuda
from trajkern.ops.cuda import CudaKernel, padded
from trajkern.ops.precision import full_precision
from trajkern.ops.self_check import WIDTH, SelfCheck
from trajkern.ops.surprise.folding import first_bias_and_scale

# Beyond this many transitions in a batch, multiplies outweigh launches, and cuBLAS does them.
MAX_FUSED_ROWS = 2048


class CudaSurprise(CudaKernel):
    def __init__(
        self, routes: Tensor, depth: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, variance: Tensor
    ) -> None:
        super().__init__(routes)
        self._transitions = len(depth)
        bias1, scale = first_bias_and_scale(depth, w1, b1, variance)
        self._w1, padded_w2 = padded(w1), padded(w2)
        self._w2 = padded_w2[:, : len(w1)]
        predictor = self._hold(self._w1, bias1, padded_w2, b2, scale)
        self._native = _cuda.Surprise(
            self._index, *routes.shape, len(w1), *self._hold(routes), routes.dtype is float64, *predictor
        )

    def __call__(self, states: Tensor, classes: Tensor) -> Tensor:
        batch, native = states.shape[0], self._native
        terms = self._empty(batch, self._transitions)
        if batch * self._transitions > MAX_FUSED_ROWS:
            with full_precision():
                for part in zip(
                    *(tensor.split(native.max_batch()) for tensor in (states, classes, terms)), strict=True
                ):
                    self._run_in_stages(*part)
            return terms
        workspace = self._empty(native.workspace_bytes(batch), dtype=uint8)
        native.run(
            *(states.data_ptr(), states.dtype is float64, classes.data_ptr(), batch, terms.data_ptr()),
            *(workspace.data_ptr(), self.tile, self._stream()),
        )
        return terms

    def _run_in_stages(self, states: Tensor, classes: Tensor, terms: Tensor) -> None:
        batch, native, stream = len(states), self._native, self._stream()
        residuals = self._empty(batch * states.shape[1], self._w1.shape[1])
        native.subtract(
            states.data_ptr(), states.dtype is float64, classes.data_ptr(), batch, residuals.data_ptr(), stream
        )
        hidden = residuals[:-batch] @ self._w1.T
        native.activate(batch, hidden.data_ptr(), stream)
        products = hidden @ self._w2.T
        native.add_errors(batch, residuals.data_ptr(), products.data_ptr(), terms.data_ptr(), stream)


pack = CudaSurprise


def self_check(check: SelfCheck) -> None:
    draw = check.draw
    shapes = {"routes": (3, 3, WIDTH), "depth": (2, WIDTH), "w1": (24, WIDTH), "b1": (24,), "w2": (WIDTH, 24)}
    check.pack(**{name: draw(*shape) for name, shape in shapes.items()}, b2=draw(WIDTH), variance=draw(2, WIDTH).exp())
    for batch in (9, MAX_FUSED_ROWS // 2 + 1):
        check.compare(draw(batch, 3, WIDTH), torch.arange(batch, device="cpu") % 3, every_tile=batch == 9)
