"""Chooses the matrices that bring a network's blocks to one width."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor


def random_projections(widths: Sequence[int], max_width: int, seed: int, *, narrow: bool = False) -> list[Tensor]:
    """Draws a Gaussian matrix for each run of consecutive blocks of one width.

    The blocks of a run share their matrix, so that a skip connection is still an identity afterwards.

    Args:
        widths: The width of each block.
        max_width: The common width, unless every block is narrower. It is then that of the widest.
        seed: The seed of the matrices.
        narrow: Whether to project blocks that all have one width too, if it is above `max_width`.

    Returns:
        A float32 (width, common width) matrix for each run, on the CPU, or none if the blocks need no projection.

    Examples:
        >>> [tuple(matrix.shape) for matrix in random_projections([64, 64, 128], max_width=32, seed=0)]
        [(64, 32), (128, 32)]
        >>> random_projections([64, 64], max_width=32, seed=0)
        []
    """
    runs = [width for width, _ in groupby(widths)]
    if len(runs) == 1 and not (narrow and runs[0] > max_width):
        return []
    common = min(max_width, max(runs))
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(width, common, generator=generator, dtype=torch.float32) / common**0.5 for width in runs]


def path_shape(widths: Sequence[int], projections: Sequence[Tensor]) -> tuple[int, int]:
    """Returns the (L, D) shape of one path, for blocks of these widths and their `random_projections`."""
    return len(widths), projections[0].shape[1] if projections else widths[0]
