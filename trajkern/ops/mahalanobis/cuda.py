"""Packs `Mahalanobis` for the CUDA kernels."""

from typing import Any

import torch
from torch import Tensor, float64, int64, uint8

from trajkern.ops import _cuda
from trajkern.ops.cuda import CudaKernel, address, padded
from trajkern.ops.mahalanobis.whitening import discriminants_and_whitened, exact_if_leaking, unrounded
from trajkern.ops.self_check import WIDTH, SelfCheck

# Up to this many samples, Mahalanobis takes the kernel with one grid barrier. It holds at most 32.
MAX_SMALL_BATCH = 32


class CudaMahalanobis(CudaKernel):
    def __init__(
        self,
        means: Tensor,
        factor: Tensor,
        background_mean: Tensor | None = None,
        background_factor: Tensor | None = None,
        remainder: Tensor | None = None,
        background_remainder: Tensor | None = None,
    ) -> None:
        super().__init__(means)
        if background_factor is None:
            background_factor = factor[:0]
        (centre, weights, offsets), whitened = discriminants_and_whitened(
            means, unrounded(factor, remainder), background_mean
        )
        exact = exact_if_leaking(factor, remainder), exact_if_leaking(background_factor, background_remainder)
        centred_means, column_norms = means.double() - centre, factor.double().norm(dim=0)
        self._native = _cuda.Mahalanobis(
            *(self._index, *means.shape, len(factor), len(background_factor)),
            *(*self._hold(means), means.dtype is float64),
            *self._hold(centre, weights, offsets, padded(weights), offsets.float(), weights.norm(dim=1).float()),
            *self._hold(padded(factor), padded(background_factor)),
            *self._hold(whitened.float(), column_norms.float()),
            *(self._hold(matrix)[0] if len(matrix) else 0 for matrix in exact),
            *self._hold(background_factor.double().norm(dim=0).float()),
        )
        # The small-batch kernel whitens a sample again, slowly, where taking away the whitened mean cancels too much.
        terms = (centred_means * column_norms).square().sum(1)
        often_cancels = torch.maximum(offsets / 50**2, terms / 500**2).median() > len(factor)
        self._max_small_batch = 0 if often_cancels else self._native.max_small_batch()

    def __call__(self, x: Tensor, with_background: bool) -> tuple[Any, ...]:
        batch, native = x.shape[0], self._native
        distances = self._empty(batch)
        classes = self._empty(batch, dtype=int64)
        background = self._empty(batch) if with_background else None
        workspace = self._empty(native.workspace_bytes(batch), dtype=uint8)
        arguments = (
            *(x.data_ptr(), x.dtype is float64, batch, distances.data_ptr(), classes.data_ptr(), address(background)),
            workspace.data_ptr(),
        )
        if batch <= MAX_SMALL_BATCH and batch <= self._max_small_batch and self.tile == _cuda.CHOOSE_TILE:
            native.run_small(*arguments, self._stream())
        else:
            native.run(*arguments, self.tile, self._stream())
        return (distances, classes, background) if with_background else (distances, classes)


pack = CudaMahalanobis


def self_check(check: SelfCheck) -> None:
    draw = check.draw
    means, factor = draw(70, WIDTH), draw(40, WIDTH).triu() / WIDTH**0.5
    check.pack(means=means, factor=factor, background_mean=draw(WIDTH), background_factor=draw(33, WIDTH).triu())
    # The small-batch kernel has another way for a sample that is close to its mean.
    check.compare(torch.cat([draw(17, WIDTH), means[:1] + 1e-3 * draw(WIDTH)]), True, every_tile=True)
