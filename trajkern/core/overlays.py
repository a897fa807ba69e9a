"""Draws a heat map over its image, on a scale that depends only on the scorer's threshold."""

import numpy as np
from PIL import Image, ImageFilter
from torch import Tensor

_RATIOS = (0.6, 1.0, 1.6)
_COLOURS = ((40, 120, 255, 0), (255, 225, 0, 110), (230, 0, 0, 150))
"""These are the RGBA colours of heat that is each of `_RATIOS` times the threshold."""
_OUTLINE = (230, 0, 0, 255)
_PIXELS_PER_LINE_WIDTH = 300
_LONGEST_SIDE = 1024
"""The colours are worked out at no more than this size, and then enlarged."""


def overlay(image: Image.Image, heat_map: Tensor, threshold: float) -> Image.Image:
    """Returns the image with an (H, W) map stretched over the whole of it, and a line around what is over threshold."""
    ratios = (heat_map.detach().float().cpu().numpy() / threshold).clip(0, _RATIOS[-1])
    scale = min(1, _LONGEST_SIDE / max(image.size))
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    smooth = np.asarray(Image.fromarray(ratios).resize(size, Image.Resampling.BILINEAR))
    colours = np.stack([np.interp(smooth, _RATIOS, channel) for channel in zip(*_COLOURS, strict=True)], 2)
    # Any share of a marked pixel counts, so that a mask of one pixel survives shrinking.
    marks = Image.fromarray((heat_map > threshold).float().cpu().numpy())
    is_marked = np.asarray(marks.resize(size, Image.Resampling.BOX)) > 0
    grown = Image.fromarray(is_marked).convert("L")
    grown = grown.filter(ImageFilter.MaxFilter(3 + 2 * (max(size) // _PIXELS_PER_LINE_WIDTH)))
    colours[(np.asarray(grown) > 0) & ~is_marked] = _OUTLINE
    layer = Image.fromarray(colours.round().astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
    return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")
