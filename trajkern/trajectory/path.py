"""Stacks the pooled states of a network's blocks into one (N, L, D) path."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor


def unit(x: Tensor) -> Tensor:
    """Scale the last dimension to length 1. A zero vector stays zero."""
    # In float32 the squares can overflow, which would turn a huge vector into an innocent zero.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
    return x / length.clamp_min_(1e-37).to(x.dtype)


def random_projections(widths: Sequence[int], max_width: int, seed: int) -> list[Tensor]:
    """A Gaussian matrix for each run of blocks of one width, or none if all the widths agree.

    The blocks of a run share their matrix, so that a skip connection is still an identity afterwards.
    """
    runs = [width for width, _ in groupby(widths)]
    if len(runs) == 1:
        return []
    common = min(max_width, max(runs))
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(width, common, generator=generator, dtype=torch.float32) / common**0.5 for width in runs]


def project_path(states: Sequence[Tensor], projections: Sequence[Tensor], *, unit_states: bool) -> Tensor:
    """The float32 path, with each state scaled to unit length before its projection if `unit_states`."""
    runs = [torch.stack(list(run), 1).float() for _, run in groupby(states, key=lambda state: state.shape[1])]
    if unit_states:
        runs = [unit(run) for run in runs]
    if not projections:
        return runs[0]
    return torch.cat([run @ matrix for run, matrix in zip(runs, projections, strict=True)], 1)
