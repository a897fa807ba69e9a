"""`LinearSurprise` keeps its matrices one after another in a flat tensor, beside the widths of the blocks."""

from itertools import pairwise

import torch
from torch import Tensor


def matrices_in(weights: Tensor, widths: Tensor) -> list[Tensor]:
    """Returns a view of each transition's matrix, or raises a ValueError if the two tensors do not agree."""
    if widths.dtype is not torch.int64 or widths.ndim != 1 or len(widths) < 2 or widths.min() < 1:
        raise ValueError("widths must be two or more positive int64 numbers")
    shapes = [(after, before) for before, after in pairwise(widths.tolist())]
    sizes = [after * before for after, before in shapes]
    if weights.shape != (sum(sizes),):
        raise ValueError(f"weights must have shape ({sum(sizes)},) for these widths, not {tuple(weights.shape)}")
    return [part.view(shape) for part, shape in zip(weights.split(sizes), shapes, strict=True)]
