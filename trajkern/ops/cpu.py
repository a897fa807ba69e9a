"""Lends torch's threads to the CPU kernels, and packs the pooling and projection that feed the ops."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor, from_numpy, get_num_threads

from trajkern import _compat
from trajkern.core.forking import torchs_openmp
from trajkern.ops import _cpu

__getattr__ = _compat.moved_from(__name__)

_openmp = map(torchs_openmp, ("GOMP_parallel", "omp_get_thread_num"))
_cpu._borrow_threads(*(ctypes.cast(function or 0, ctypes.c_void_p).value or 0 for function in _openmp))


def pool(target: str, axes: tuple[int, ...]) -> Callable[[np.ndarray, int], np.ndarray | None]:
    return partial(_cpu.pool, target, sum(1 << axis for axis in axes))


def pool_into(target: str, axes: tuple[int, ...]) -> Callable[[np.ndarray, np.ndarray, int, int, int], bool]:
    return partial(_cpu.pool_into, target, sum(1 << axis for axis in axes))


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
