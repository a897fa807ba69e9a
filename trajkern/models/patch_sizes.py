"""Reads from a trace how many pixels a block's cells span, and whether they tile the image."""

import math
from collections.abc import Sequence
from itertools import takewhile

from torch import nn

from trajkern.models.trace import Value


def steps_to(value: Value) -> list[Value]:
    """Returns all that `value` depends on, in order of execution."""
    seen: set[Value] = set()
    waiting = [value]
    while waiting:
        new = {source for source in waiting.pop().sources if source not in seen}
        seen |= new
        waiting += new
    return sorted(seen, key=lambda step: step.index)


def cell_size(steps: Sequence[Value], grid: Sequence[int], image: Sequence[int]) -> tuple[int, ...] | None:
    """Returns the height and width of a cell in pixels, or None if `steps` do not show them.

    It is the stride of the first layer, doubled for each later halving of the grid.
    """
    stem = _before_weights(steps)
    if len(stem) == len(steps) or any(step.operation == "interpolate" for step in stem):
        return None
    call = steps[len(stem)].call
    if call is not None and isinstance(call.module, nn.Conv2d):
        strides = call.module.stride
    elif padded := [step.shape[2:] for step in stem if step.operation == "pad" and len(step.shape) == 4]:
        strides = tuple(max(1, pixels // cells) for pixels, cells in zip(padded[-1], grid, strict=True))
    else:
        return None
    size = []
    for stride, cells, pixels in zip(strides, grid, image, strict=True):
        size.append(stride << max(0, round(math.log2(pixels / (cells * stride)))))
        if abs(cells * size[-1] - pixels) >= size[-1]:
            return None
    return tuple(size)


def tiles(steps: Sequence[Value], grid: Sequence[int], image: Sequence[int]) -> bool:
    """Tells whether the first layer cuts the whole image into patches that do not overlap, as a ViT's does."""
    stem = _before_weights(steps)
    call = steps[len(stem)].call if len(stem) < len(steps) else None
    layer = call.module if call else None
    if isinstance(layer, nn.Conv2d) and (layer.kernel_size != layer.stride or layer.padding not in ((0, 0), "valid")):
        return False
    if any(step.operation == "interpolate" for step in stem):
        return True
    cell = cell_size(steps, grid, image) or [pixels // cells for pixels, cells in zip(image, grid, strict=True)]
    return all(cells * size == pixels for cells, size, pixels in zip(grid, cell, image, strict=True))


def _before_weights(steps: Sequence[Value]) -> list[Value]:
    return list(takewhile(lambda step: step.operation not in ("conv2d", "linear"), steps))
