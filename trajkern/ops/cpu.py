"""Packs each op for the CPU kernels, which take NumPy views of the tensors and torch's thread count."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, from_numpy, get_num_threads

from trajkern.core.forking import torchs_openmp
from trajkern.ops import _cpu
from trajkern.ops.folding import first_bias_and_scale
from trajkern.ops.knn_index import KnnIndex, build_index

_openmp = map(torchs_openmp, ("GOMP_parallel", "omp_get_thread_num"))
_cpu._borrow_threads(*(ctypes.cast(function or 0, ctypes.c_void_p).value or 0 for function in _openmp))


class knn:
    def __init__(self, target: str, rows: Tensor, index: dict[str, Tensor] | None = None) -> None:
        self.index = KnnIndex(**index) if index else build_index(rows, target)
        self.native = _cpu.Knn(target, self.index.arrays(rows))

    def __call__(self, queries: Tensor, k: int, kth_only: bool) -> tuple[Tensor, Tensor | None]:
        distances, indices = self.native.run(queries.numpy(), k, kth_only, get_num_threads())
        return from_numpy(distances), None if kth_only else from_numpy(indices)


def mahalanobis(
    target: str,
    means: Tensor,
    factor: Tensor,
    background_mean: Tensor | None = None,
    background_factor: Tensor | None = None,
) -> Callable[..., Any]:
    centre = means.double().mean(0).to(means.dtype) if background_mean is None else background_mean
    whitened = ((means.double() - centre) @ factor.double().T).float()
    background = factor[:0] if background_factor is None else background_factor
    native = _cpu.Mahalanobis(
        target, means.numpy(), centre.numpy(), knn(target, whitened).native, factor.numpy(), background.numpy()
    )

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        results = native.run(x.numpy(), with_background, get_num_threads())
        return tuple(map(from_numpy, results[: 2 + with_background]))

    return nearest


def surprise(
    target: str,
    routes: Tensor,
    depth: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    variance: Tensor,
    bfloat16: bool = False,
) -> Callable[..., Any]:
    bias1, scale = first_bias_and_scale(depth, w1, b1, variance)
    native = _cpu.Surprise(target, *(part.numpy() for part in (routes, w1, bias1, w2, b2, scale)), bfloat16)
    return lambda states, classes: from_numpy(native.run(states.numpy(), classes.numpy(), get_num_threads()))


def pool(target: str, axes: tuple[int, ...]) -> Callable[[np.ndarray, int], np.ndarray | None]:
    return partial(_cpu.pool, target, sum(1 << axis for axis in axes))


def projection(target: str, matrices: Sequence[Tensor]) -> Callable[..., Tensor]:
    natives = [_cpu.Projection(target, matrix.contiguous().numpy()) for matrix in matrices]
    width = matrices[0].shape[1]

    def project(runs: list[list[Tensor]], unit: bool) -> Tensor:
        path, first = np.empty((len(runs[0][0]), sum(map(len, runs)), width), np.float32), 0
        for native, run in zip(natives, runs, strict=True):
            native.run(tuple(state.numpy() for state in run), unit, path, first, get_num_threads())
            first += len(run)
        return from_numpy(path)

    return project
