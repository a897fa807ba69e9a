"""The point that a search subtracts from rows and queries. The nearer it is to most rows, the tighter its bounds."""

import numpy as np
from torch import Tensor, from_numpy
from torch.linalg import vector_norm

from trajkern.ops.precision import wide

# The mean of this many rows adds under 1% to their squared lengths.
_SAMPLE_ROWS = 128
# A row that is this many times as far out as the median row is left out of the mean.
_OUTLYING = 8


def sample_of(rows: Tensor, count: int) -> Tensor:
    """Returns the same `count` random rows on every call, or all the rows if there are no more."""
    if len(rows) <= count:
        return rows
    chosen = np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))
    return rows.index_select(0, from_numpy(chosen).to(rows.device))


def centre_of(rows: Tensor) -> Tensor:
    """Returns the mean of a sample of the rows, without those that would drag it away from the others."""
    sample = wide(sample_of(rows, _SAMPLE_ROWS))
    typical = sample.index_select(0, vector_norm(sample, dim=1).argsort()[(len(sample) - 1) // 2, None])
    distances = vector_norm(sample - typical, dim=1)
    kept = (distances <= _OUTLYING * distances.sort().values[len(sample) // 2]).to(sample.dtype)
    return (kept[:, None] / kept.sum() * sample).sum(0).to(rows.dtype)
