"""Holds the linear algebra that several layers share."""

import torch
from torch import Tensor


def leading_subspace(rows: Tensor, count: int, iterations: int, generator: torch.Generator) -> Tensor:
    """Approximates the span of the `count` leading right singular vectors of (N, D) rows, by subspace iteration.

    Returns a (D, count) orthonormal basis, in the dtype and on the device of `rows`. The start is drawn on the CPU,
    so that it is the same for every device.
    """
    basis = torch.randn(rows.shape[1], count, generator=generator, dtype=rows.dtype, device="cpu").to(rows.device)
    for _ in range(iterations):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    return basis
