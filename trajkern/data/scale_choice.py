"""Chooses one scale for a data set, from a sample of its images."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trajkern.data.images import has_8_bits, read_image
from trajkern.data.levels import BYTE, FLOAT, Levels, levels_of, range_of
from trajkern.data.scale import EIGHT_BITS, ImageScale
from trajkern.data.sets import ImageSet

_SAMPLE = 256
_STRAY_PIXELS, _STRAY_IMAGES = 0.001, 0.1
_MARGIN = 0.1
"""This share of the range is added at each end, so that what is a little brighter than the fit's images shows."""


class _Extent(NamedTuple):
    depth: str
    declared: tuple[float, float]
    low: float
    high: float


def choose_scale(images: Sequence[Any] | ImageSet, levels: Sequence[float] | None = None) -> ImageScale:
    """Chooses the levels that are black and white for a whole data set, from up to 256 of its images.

    The scale is for the most common depth. It is the declared range for 8-bit files, and for others that fill over half
    of it. Otherwise it spans the levels that were found, without hot pixels and stray images, and a tenth more.

    Args:
        images: The paths of the training images, or a set of them. Unreadable ones are passed over.
        levels: The black and the white to use. Only the depth is then taken from the images.

    Returns:
        The scale.

    Raises:
        ValueError: `levels` are not a finite black and a higher white.

    Examples:
        >>> from PIL import Image
        >>> Image.fromarray(np.repeat([[3000, 3000, 4000, 4000]], 4, 0).astype(np.uint16)).save("thermal.png")
        >>> print(choose_scale(["thermal.png"]))
        uint16 levels from 2900 (black) to 4100 (white)
    """
    if levels is not None:
        black, white = levels
        ImageScale(black, white)  # so that wrong ones are refused before any image is read
    found = images if isinstance(images, ImageSet) else ImageSet(images, read_image, None)
    rows = np.random.default_rng(0).choice(len(found), min(len(found), _SAMPLE), replace=False).tolist()
    extents = [extent for row in rows if (extent := _extent(found, found.keys[row]))]
    counts = Counter(extent.depth for extent in extents)
    depth = max(counts, key=lambda each: (counts[each], each != BYTE, each), default=BYTE)
    if levels is not None:
        return ImageScale(black, white, depth)
    if depth == BYTE:
        return EIGHT_BITS
    return ImageScale(*_window([extent for extent in extents if extent.depth == depth]), depth)


def _extent(images: ImageSet, key: Any) -> _Extent | None:
    """Returns an image's depth and the range of its levels, or None if it is unreadable."""
    if images.read is read_image and has_8_bits(key):  # saves decoding it
        return _Extent(BYTE, range_of(BYTE), 0, 255)
    if (image := images.read_or_none(key)) is None:  # it is named when the model's turn comes
        return None
    if (levels := levels_of(image)) is None:
        return _Extent(BYTE, range_of(BYTE), 0, 255)
    return _Extent(levels.depth, levels.declared, *_ends(levels))


def _ends(levels: Levels) -> tuple[float, float]:
    """Returns the lowest and the highest level that fills a square of four pixels, or a thousandth of the image."""
    values = levels.values
    is_shown = np.isfinite(values).all(2) & (True if levels.opacity is None else levels.opacity > 0)
    if not is_shown.any():
        return math.nan, math.nan
    shown = values[is_shown].ravel()
    strays = int(_STRAY_PIXELS * len(shown))
    low, high = map(float, np.partition(shown, [strays, -1 - strays])[[strays, -1 - strays]])
    corners = [np.s_[:-1, :-1], np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[1:, 1:]]
    if (squares := np.logical_and.reduce([is_shown[corner] for corner in corners])).any():
        parts = [values[corner] for corner in corners]
        low = min(low, float(reduce(np.maximum, parts)[squares].min()))
        high = max(high, float(reduce(np.minimum, parts)[squares].max()))
    return low, high


def _window(extents: list[_Extent]) -> tuple[float, float]:
    least, most = min(each.declared[0] for each in extents), max(each.declared[1] for each in extents)
    lows, highs = np.array([(each.low, each.high) for each in extents]).T
    if not len(lows := lows[~np.isnan(lows)]):
        return least, most
    highs = highs[~np.isnan(highs)]
    # An image counts unless it lies beyond the usual range by more than that range's own width.
    usual = np.quantile(lows, _STRAY_IMAGES, method="lower"), np.quantile(highs, 1 - _STRAY_IMAGES, method="higher")
    width = usual[1] - usual[0]
    low, high = float(lows[lows >= usual[0] - width].min()), float(highs[highs <= usual[1] + width].max())
    is_inside = least <= low and high <= most
    if is_inside and (low == high or high - low > (most - least) / 2):
        return least, most
    margin = _MARGIN * ((high - low) or abs(high))
    # Round numbers are easier to read, and to give again.
    digits = 1 - math.floor(math.log10(margin))
    if extents[0].depth != FLOAT:
        digits, margin = min(digits, 0), max(margin, 1)
    black, white = round(low - margin, digits), round(high + margin, digits)
    black = max(black, 0) if low >= 0 else black
    return (max(black, least), min(white, most)) if is_inside else (black, white)
