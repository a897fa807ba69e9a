"""Measures where a grid's cells lie in the image, by adding spots of noise at known places.

Strides and padding alone do not tell. They centre a ResNet's cell i on pixel 16i, but its trained filters lean so far
that it answers best to pixels near 16i + 7.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from trajkern.models.patches import PatchLayout

_CELLS_FOR_A_SPOT = 4
"""Each spot has this many rows and columns to itself, so that one pass tries many."""
_SPOTS = 36
_BACKGROUND = 0.3
"""The spots lie on noise of this deviation, since a blank image would leave many units switched off."""

Line = tuple[float, float]
"""This is the start and the stride of rows or columns, in pixels. Cell i is centred at start + (i + ½) × stride."""


def measured_lines(
    layout: PatchLayout, strides: Sequence[float] | None, like: Tensor, record: Callable[[Tensor], list[Tensor]]
) -> list[Line] | None:
    """Returns the lines of the rows and the columns, or None if the grid is too small or the spots do not show.

    The `strides` are measured too if they are None. `like` is one image, of which only the shape, dtype and device
    count. `record` gives the reading of two images.
    """
    if min(layout.grid) < _CELLS_FOR_A_SPOT:
        return None
    random = np.random.default_rng(0)
    cell = np.divide(layout.image, layout.grid)
    size = np.ceil(cell / 2).astype(int)
    areas = list(product(*(np.array_split(np.arange(cells), cells // _CELLS_FOR_A_SPOT) for cells in layout.grid)))
    # The first image has no spots.
    images = np.repeat(
        _BACKGROUND * random.standard_normal(like.shape), 2 * math.ceil((_SPOTS / len(areas) + 1) / 2), 0
    )
    places = []
    for image, area in product(images[1:], areas):
        middle = np.array([side[0] + len(side) * random.uniform(0.25, 0.75) for side in area]) * cell
        top, left = corner = (middle - size / 2).round().astype(int)
        image[:, top : top + size[0], left : left + size[1]] += random.standard_normal((len(image), *size))
        places.append(corner + size / 2)
    paths = torch.cat([record(pair.to(like))[0].cpu() for pair in torch.from_numpy(images).float().split(2)])
    changes = (paths[1:] - paths[0]).view(len(paths) - 1, *layout.grid, -1).square().sum(3).numpy()
    if not changes.max() > 0:
        return None
    found = [_centroid(change, *area) for change, area in product(changes, areas)]
    lines = []
    for side, (pixels, cells) in enumerate(zip(np.transpose(places), np.transpose(found), strict=True)):
        slope = 1 / strides[side] if strides else np.polyfit(pixels, cells, 1)[0]
        if not (slope > 0 and np.std(cells - slope * pixels) < min(1, np.std(cells))):
            return None
        lines.append((float(np.mean(pixels - cells / slope)), float(1 / slope)))
    return lines


def _centroid(change: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> tuple[float, float]:
    """Returns the middle, in cells, of what changed at least half as much as the most in an area."""
    part = change[np.ix_(rows, columns)].astype(float)
    weights = (part - part.max() / 2).clip(min=1e-30)
    return np.average(rows + 0.5, weights=weights.sum(1)), np.average(columns + 0.5, weights=weights.sum(0))
