"""Decodes an image file into the RGB picture that a viewer would show, and keeps any levels beyond 8 bits with it."""

import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from trajkern.core.errors import ImageFileWarning, plain_text
from trajkern.data.formats.extras import avif_levels, heic_levels, jpeg_2000_levels
from trajkern.data.formats.jpeg import with_jpeg_end
from trajkern.data.formats.netpbm import netpbm_levels
from trajkern.data.formats.pillow import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from trajkern.data.formats.pillow import open_image, raw_mode, upright
from trajkern.data.formats.tiff import TIFF_STARTS, by_tifffile, tiff_levels
from trajkern.data.formats.vips import is_heif, long_png_levels, png_levels
from trajkern.data.levels import BYTE, DeepImage, Levels, levels_of

_LEVELS = {"PNG": png_levels, "TIFF": tiff_levels, "PPM": netpbm_levels, "AVIF": avif_levels}
_LEVELS["JPEG2000"] = jpeg_2000_levels
_LEVELS["HEIF"] = lambda file, image: heic_levels(file, check_size)  # if the program has registered its plug-in
_START_BYTES = 64
# Above a phone's 200-megapixel photographs.
MAX_PIXELS = 250_000_000
# Preprocessing enlarges the short side, which would turn a one-pixel strip into gigabytes.
MAX_ASPECT_RATIO = 1000


class UnreadableImageError(OSError):
    """An image file is damaged, too large, or of an unknown format."""


def read_image(path: str | os.PathLike[str], *, reserve: Callable[[int], object] | None = None) -> Image.Image:
    """Decodes an image file as a viewer would show it.

    Args:
        path: The file. Its format is told from its content.
        reserve: A function that is called with the number of pixels, before any is decoded.

    Returns:
        The first frame in RGB, the right way up, with white behind whatever is transparent. An image of over 8 bits
        also keeps its levels, for a preprocessing from `ImageScale.applied_to`. Anything else sees 8 bits of it.

    Raises:
        UnreadableImageError: The file is missing, damaged, of an unknown format or too large. Pillow's limit
            `Image.MAX_IMAGE_PIXELS` applies too.

    Examples:
        >>> Image.new("RGBA", (4, 4)).save("transparent.png")
        >>> read_image("transparent.png").getpixel((0, 0))
        (255, 255, 255)
    """
    with decoding(path):
        return _decoded(_Source(path, reserve))


def is_image(path: Path) -> bool:
    """Tells from its content whether a file is of a format that `read_image` knows. No pixel is decoded."""
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
            try:
                open_image(file)
            except UnidentifiedImageError:
                return start.startswith(TIFF_STARTS) or is_heif(start)
    except Exception as error:  # Pillow raises many types on other files
        return isinstance(error, Image.DecompressionBombError) or _is_long_text(error)
    return True


def has_8_bits(path: Any) -> bool:
    """Tells whether a file's header shows that it has no more than 8 bits. For some formats only decoding does."""
    with suppress(Exception), open(path, "rb") as file, open_image(file) as image:  # `read_image` names any fault
        return image.format not in _LEVELS or (image.format == "PNG" and ";16" not in raw_mode(image))
    return False


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Turns any failure into an `UnreadableImageError` that names the image."""
    callers = sys.exc_info()[1]
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        _drop_locals(error, callers)
        raise UnreadableImageError(plain_text(f"cannot read {name}: {_reason(error)}")) from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"at {width}x{height}, it is over the limit of {MAX_PIXELS / 1e6:g} megapixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"at {width}x{height}, one side is over {MAX_ASPECT_RATIO} times the other")


def to_rgb(image: Image.Image) -> Image.Image:
    if (levels := levels_of(image)) is not None:
        return image if isinstance(image, DeepImage) else DeepImage(levels)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # as viewers do, pass over a damaged profile or an RGB one
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class _Source:
    """This is a file that is being read. It can be opened again, also if it was given as a stream."""

    def __init__(self, path: Any, reserve: Callable[[int], object] | None = None) -> None:
        is_stream = hasattr(path, "read")
        with suppress(AttributeError, io.UnsupportedOperation):  # as Pillow does
            path.seek(0)
        self._content, self._reserve = path.read() if is_stream else None, reserve
        self.name = "an image" if is_stream else os.fsdecode(path)

    def reopened(self) -> IO[bytes]:
        return open(self.name, "rb") if self._content is None else io.BytesIO(self._content)

    def admit(self, width: int, height: int) -> None:
        """Checks the size and reserves it, before any pixel is decoded."""
        check_size(width, height)
        reserve, self._reserve = self._reserve, None
        if reserve:
            reserve(width * height)

    def drops(self, parts: str) -> None:
        self.warn(f"has several {parts}, of which only the first is read: save each as a file to have all read")

    def warn(self, message: str) -> None:
        """Names the folder and not the file, so that Python shows the warning once for all that are alike."""
        subject = self.name if self._content is not None else f"an image in {Path(self.name).parent}"
        warnings.warn(plain_text(f"{subject} {message}"), ImageFileWarning, stacklevel=1)

    def image_of(self, levels: Levels) -> Image.Image:
        return DeepImage(levels, self.name, partial(_as_before_scales, self))


def _decoded(source: _Source) -> Image.Image:
    with source.reopened() as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        start = file.read(_START_BYTES)
        try:
            return _by_pillow(file, source)
        except UnidentifiedImageError:
            if start.startswith(TIFF_STARTS):
                return source.image_of(by_tifffile(file, source.admit, source.drops))
            if not is_heif(start):
                raise
            levels = heic_levels(file, source.admit)
        except ValueError as error:
            if not _is_long_text(error):
                raise
            levels = long_png_levels(file, source.admit)
        return levels.picture(0, 255) if levels.depth == BYTE else source.image_of(levels)


def _by_pillow(file: IO[bytes], source: _Source) -> Image.Image:
    with open_image(file) as image:
        source.admit(*image.size)
        if image.format == "TIFF" and image.is_animated:
            source.drops("pages")
        try:
            levels = _LEVELS[image.format](file, image) if image.format in _LEVELS else None
        except Exception as error:  # a library is missing, or is stricter than Pillow
            if isinstance(error, MemoryError) or _is_garbled(image):
                raise
            picture = to_rgb(upright(image))
            source.warn(f"is read by Pillow alone, which may get its levels or its crop wrong: {_reason(error)}")
            return picture
        if levels:
            return source.image_of(levels)
        try:
            return to_rgb(upright(image))
        except OSError:
            is_jpeg = image.format in ("JPEG", "MPO")
            if not is_jpeg or not (ended := with_jpeg_end(file, image)):
                raise
            return to_rgb(upright(open_image(ended)))


def _as_before_scales(source: _Source) -> Image.Image:
    """Decodes a file as the fit of a scorer without a scale did. It raises for a file that was refused then."""
    with decoding(source.name), source.reopened() as file, open_image(file) as image:
        if _has_raw_planes(image):
            raise ValueError("it has uncompressed 16-bit colour planes")
        return _high_byte(image) if upright(image).mode.startswith(("I", "F")) else to_rgb(image)


def _drop_locals(error: BaseException | None, callers: BaseException | None) -> None:
    """Clears the frames of an error's tracebacks. A batch keeps its errors, which would otherwise keep the pixels."""
    while error is not None and error is not callers:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a supported format"
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        advice = ", which is twice PIL.Image.MAX_IMAGE_PIXELS" if limit < MAX_PIXELS else ""
        return f"it is over the limit of {min(limit, MAX_PIXELS) / 1e6:.3g} megapixels{advice}"
    return " ".join(str(getattr(error, "strerror", None) or error).split())


def _is_long_text(error: Exception) -> bool:
    """Tells whether Pillow has refused a PNG for the length of its text or its profile."""
    return "MAX_TEXT" in str(error) or "Decompressed Data Too Large" in str(error)


def _is_garbled(image: Any) -> bool:
    """Tells whether Pillow may silently give other levels than a TIFF holds."""
    is_big_endian = image.format == "TIFF" and image.tag_v2.prefix == b"MM"
    return (is_big_endian and image.mode in ("I", "F")) or _has_raw_planes(image)


def _has_raw_planes(image: Image.Image) -> bool:
    """Tells whether a TIFF has uncompressed 16-bit colour planes, which Pillow would silently read as 8-bit ones."""
    tags = getattr(image, "tag_v2", {})
    is_raw_planar = tags.get(Tag.PlanarConfiguration) == 2 and image.info.get("compression") == "raw"
    return is_raw_planar and len(image.getbands()) > 1 and 16 in tags.get(Tag.BitsPerSample, ())


def _high_byte(grey: Image.Image) -> Image.Image:
    """Scales grey levels to 8 bits. `convert` would clip 16-bit levels to white, and round floats to black."""
    white = 1 if grey.mode == "F" else 65535
    levels = np.asarray(grey)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels run from {levels.min():g} to {levels.max():g}, outside 0 to {white}")
    # The high byte, as Pillow takes of 16-bit colour.
    pixels = (np.rint(levels * 255) if grey.mode == "F" else levels >> 8).astype(np.uint8)
    if getattr(grey, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0:  # 0 is white; Pillow heeds it up to 8 bits
        pixels = 255 - pixels
    if "transparency" in grey.info:
        pixels[levels == grey.info["transparency"]] = 255
    return Image.fromarray(pixels).convert("RGB")
