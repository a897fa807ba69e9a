"""Packs `Mahalanobis` for the CPU kernel, which searches the whitened means with the kNN kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, from_numpy, get_num_threads

from trajkern.ops import _cpu
from trajkern.ops.knn.cpu import CpuKnn


def pack(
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
        target, means.numpy(), centre.numpy(), CpuKnn(target, whitened).native, factor.numpy(), background.numpy()
    )

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        results = native.run(x.numpy(), with_background, get_num_threads())
        return tuple(map(from_numpy, results[: 2 + with_background]))

    return nearest
