"""Computes z-scores against held-out in-distribution data."""

import torch
from torch import Tensor


def mean_and_spread(values: Tensor) -> Tensor:
    """Returns the mean and the standard deviation of each column, stacked. A constant column gets a spread of 1."""
    spread, mean = torch.std_mean(values.double(), dim=0, correction=0)
    return torch.stack([mean, spread.where(spread > 1e-12 * mean.abs(), 1)]).to(values.dtype)


def z_score(values: Tensor, moments: Tensor) -> Tensor:
    mean, spread = moments.unbind()
    return (values - mean) / spread
