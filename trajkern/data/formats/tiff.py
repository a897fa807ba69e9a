"""Reads the levels of TIFF files: with Pillow where it is exact, and else with tifffile or libvips."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL.ExifTags import Base as Tag

from trajkern.core.optional import import_optional
from trajkern.data.formats import vips
from trajkern.data.formats.pillow import Admit, raw_mode, turned, upright
from trajkern.data.levels import Levels

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _OPACITY = 1, 2
_MOST_CHANNELS = 4
# Pillow garbles several other layouts, such as compressed big-endian floats and planes of 16 bits.
_EXACT_GREY = {"I;16": 16, "I;16B": 16, "I;16N": 16, "I;12": 12, "F;32F": 32}
_EXACT_IN_VIPS = {("u", 16), ("i", 16), ("u", 32), ("i", 32), ("f", 32), ("f", 64)}  # it garbles planes of half floats


def tiff_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a TIFF that Pillow has opened, or None if it has 8 bits or is of inks."""
    tags = image.tag_v2
    is_planar = tags.get(Tag.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if max(tags.get(Tag.BitsPerSample, (1,))) <= 8 or (image.mode == "CMYK" and not is_planar):
        return None
    if (layout := raw_mode(image)) in _EXACT_GREY:
        is_inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        return replace(Levels.of(np.asarray(upright(image)), _EXACT_GREY[layout]), is_inverted=is_inverted)
    return by_tifffile(file, lambda *_: None, lambda _: None)


def by_tifffile(file: IO[bytes], admit: Admit, drops: Callable[[str], None]) -> Levels:
    """Reads the first page. `drops` is told what else the file has."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            raise ValueError(f"it is a {page.bitspersample}-bit TIFF of neither grey nor RGB: save it as one of those")
        colours = 3 if page.photometric == _RGB else 1
        extra = page.extrasamples[0] if page.extrasamples else None
        count = colours + (extra in (_PREMULTIPLIED, _OPACITY))
        admit(page.imagewidth, page.imagelength * max(1, page.imagedepth * page.samplesperpixel // _MOST_CHANNELS))
        if tiff.pages.is_multipage or page.imagedepth > 1:
            drops("pages")
        if colours == 1 and page.samplesperpixel > count:
            drops("channels")
        levels = _page_levels(file, page, count, extra == _PREMULTIPLIED)
        orientation = page.tags.valueof(Tag.Orientation.value)
        return turned(replace(levels, is_inverted=page.photometric == _WHITE_IS_ZERO), orientation)


def _page_levels(file: IO[bytes], page: Any, count: int, is_premultiplied: bool) -> Levels:
    """Decodes the first `count` channels. tifffile needs imagecodecs for LZW, which OpenCV and others write."""
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ValueError, NotImplementedError, ImportError) as error:
        if find_spec("imagecodecs") or not (isinstance(error, ImportError) or "imagecodecs" in str(error)):
            raise
        # libvips would itself invert white-is-zero levels, and divide by a premultiplied opacity.
        is_exact = (page.dtype.kind, page.bitspersample) in _EXACT_IN_VIPS
        if is_exact and page.photometric != _WHITE_IS_ZERO and not is_premultiplied:
            with suppress(Exception):  # it lacks some codecs too
                return Levels.of(vips.samples(vips.opened("tiff", file, unlimited=True))[..., :count])
        import_optional("imagecodecs")
        raise
    values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)[..., :count]
    return Levels.of(values, page.bitspersample, is_premultiplied=is_premultiplied)
