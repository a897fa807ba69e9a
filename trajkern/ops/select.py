"""Selection and ranks within rows."""

import torch
from torch import Tensor


def kth_largest(x: Tensor, k: int) -> Tensor:
    """Returns the (N, 1) k-th largest value of each row."""
    return x.topk(k, sorted=False).values.amin(1, keepdim=True)


def count_at_most(ascending: Tensor, values: Tensor) -> Tensor:
    """Counts how many of `ascending` (..., N) are no larger than each of `values` (..., M)."""
    if not torch.compiler.is_compiling():
        return torch.searchsorted(ascending, values, right=True)
    # ONNX has no such operator, so here is the bisection.
    size, counts = ascending.shape[-1], torch.zeros_like(values, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        trial = (counts + (1 << bit)).clamp_max(size)
        counts = trial.where(ascending.gather(-1, trial - 1) <= values, counts)
    return counts
