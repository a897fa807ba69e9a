"""Chooses the matrices that bring a network's blocks to one width."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor


def random_projections(widths: Sequence[int], max_width: int, seed: int, *, narrow: bool = False) -> list[Tensor]:
    """A Gaussian matrix for each run of blocks of one width, or none if all the widths agree.

    With `narrow`, widths that agree are projected too, if they are above `max_width`.

    The blocks of a run share their matrix, so that a skip connection is still an identity afterwards.
    """
    runs = [width for width, _ in groupby(widths)]
    if len(runs) == 1 and not (narrow and runs[0] > max_width):
        return []
    common = min(max_width, max(runs))
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(width, common, generator=generator, dtype=torch.float32) / common**0.5 for width in runs]
