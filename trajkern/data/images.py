"""Decodes an image file into the 8-bit RGB picture that a viewer would show."""

import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from trajkern.core.errors import plain_text

# HEIC needs a Pillow plug-in. It is listed so that a phone's photographs are reported, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm"),
)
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
        The first frame in RGB, the right way up, with white behind whatever is transparent.

    Raises:
        UnreadableImageError: The file is missing, damaged, of an unknown format or too large. Pillow's limit
            `Image.MAX_IMAGE_PIXELS` applies too.

    Examples:
        >>> Image.new("RGBA", (4, 4)).save("transparent.png")
        >>> read_image("transparent.png").getpixel((0, 0))
        (255, 255, 255)
    """
    with decoding(path):
        return _decoded(path, reserve)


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
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # as viewers do, pass over a damaged profile or an RGB one
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decoded(path: str | os.PathLike[str], reserve: Callable[[int], object] | None) -> Image.Image:
    # Pillow goes by content, and would otherwise hand PostScript named .jpg to Ghostscript.
    formats = [name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES]
    with Image.open(path, formats=formats) as image:
        check_size(*image.size)
        _check_planes(image)
        if reserve:
            reserve(image.width * image.height)
        image.filename = ""  # Pillow would map the file, and then scrambles a TIFF that is stored on its side
        image.load()
        _turn_upright(image)
        return to_rgb(image)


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
    return str(getattr(error, "strerror", None) or error)


def _check_planes(image: Image.Image) -> None:
    """Refuses uncompressed 16-bit colour planes, which Pillow would silently read as 8-bit ones."""
    tags = getattr(image, "tag_v2", {})
    is_raw_planar = tags.get(Tag.PlanarConfiguration) == 2 and image.info.get("compression") == "raw"
    if is_raw_planar and len(image.getbands()) > 1 and 16 in tags.get(Tag.BitsPerSample, ()):
        raise ValueError("it has uncompressed 16-bit colour planes: save it interleaved, or compressed")


def _turn_upright(image: Image.Image) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # damaged EXIF spoils no pixel, and Pillow turns the image before it rewrites the other tags
        return


def _to_8_bits(grey: Image.Image) -> Image.Image:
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
    return Image.fromarray(pixels)
