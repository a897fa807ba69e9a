"""The algebra that both `Surprise` kernels rely on, done once in float64."""

import torch
from torch import Tensor


def first_bias_and_scale(depth: Tensor, w1: Tensor, b1: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the depth embedding into a bias for each transition, and the variance into a factor on the error."""
    return torch.addmm(b1.double(), depth.double(), w1.double().T).float(), variance.double().rsqrt().float()
