"""Reads from a trace how many pixels a block's cells span, and so whether its grid reaches beyond the image."""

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
    stem = list(takewhile(lambda step: step.operation not in ("conv2d", "linear"), steps))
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
