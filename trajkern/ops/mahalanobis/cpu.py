"""Packs `Mahalanobis` for the CPU kernel, which searches the whitened means with the kNN kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.knn.cpu import CpuKnn
from trajkern.ops.mahalanobis.whitening import discriminants_and_whitened, exact_if_leaking, unrounded


def pack(
    target: str,
    means: Tensor,
    factor: Tensor,
    background_mean: Tensor | None = None,
    background_factor: Tensor | None = None,
    remainder: Tensor | None = None,
    background_remainder: Tensor | None = None,
) -> Callable[..., Any]:
    centre = means.double().mean(0).to(means.dtype) if background_mean is None else background_mean
    firsts = _first_of_each_row(means.numpy())
    repeats = len(firsts) < len(means)
    means = means[firsts] if repeats else means
    (_, weights, offsets), whitened = discriminants_and_whitened(means, unrounded(factor, remainder), centre)
    background = factor[:0] if background_factor is None else background_factor
    arrays = [weights, offsets, factor, exact_if_leaking(factor, remainder)]
    arrays += [background, exact_if_leaking(background, background_remainder)]
    search = CpuKnn(target, whitened.float()).native
    native = _cpu.Mahalanobis(target, means.numpy(), centre.numpy(), search, *(array.numpy() for array in arrays))

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        distances, classes, to_background = native.run(x.numpy(), with_background, get_num_threads())
        results = from_numpy(distances), from_numpy(firsts[classes] if repeats else classes)
        return (*results, from_numpy(to_background)) if with_background else results

    return nearest


def _first_of_each_row(rows: np.ndarray) -> np.ndarray:
    """Returns where each distinct row first occurs. No bound could rule out its copies, and a tie goes to the first."""
    return np.sort(np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)[1])
