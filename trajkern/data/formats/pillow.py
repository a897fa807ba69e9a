"""Opens and turns images with Pillow, and has it give all 16 bits of colour samples."""

import sys
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from trajkern.data.levels import Levels

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".png", ".bmp", ".gif", ".tif", ".tiff", ".btf"),
    *(".webp", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
)
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def open_image(file: IO[bytes]) -> Any:
    # Pillow goes by content, and would otherwise hand PostScript named .jpg to Ghostscript.
    formats = [name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES]
    return Image.open(file, formats=formats)


def upright(image: Image.Image) -> Image.Image:
    """Decodes an image, and turns it in place as its EXIF data say."""
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # damaged EXIF spoils no pixel, and Pillow turns the image before it rewrites the other tags
        return image
    return image


def turned(levels: Levels, orientation: object) -> Levels:
    """Returns the levels the right way up, for an EXIF orientation from 1 to 8."""
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 6, 7), (2, 3, 7, 8)))
    flipped = levels.moved(lambda array: array[::rows, ::columns])
    return flipped.moved(lambda array: array.swapaxes(0, 1)) if orientation in (5, 6, 7, 8) else flipped


def raw_mode(image: Any) -> str:
    """Returns Pillow's name for the layout of the samples in a file that is not decoded yet, such as "RGB;16B"."""
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def samples(file: IO[bytes], layout: str | None = None) -> np.ndarray:
    """Returns a file's upright samples. With `layout`, its bytes are taken to lie in that raw mode."""
    with open_image(file) as image:
        for number, tile in enumerate(image.tile if layout else ()):
            arguments = layout if isinstance(tile[3], str) else (layout, *tile[3][1:])
            image.tile[number] = tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)
        return np.asarray(upright(image))


def colour_samples(file: IO[bytes], layout: str) -> np.ndarray:
    """Returns 16-bit RGB or RGBA samples. Pillow keeps the high byte, which in the other byte order is the low one."""
    high = samples(file).astype(np.uint16)
    high <<= 8
    high |= samples(file, layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]])
    return high


def png_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a 16-bit PNG, or None for any other."""
    if ";16" not in (layout := raw_mode(image)):
        return None
    if layout.startswith("LA"):  # two samples of two bytes lie as four of one do
        levels = Levels.of(samples(file, "RGBA").view(">u2"))
    else:
        levels = Levels.of(colour_samples(file, layout) if layout.startswith("RGB") else samples(file).astype("u2"))
    if (transparent := image.info.get("transparency")) is None:
        return levels
    return replace(levels, opacity=(levels.values != transparent).any(2).astype(np.float32))


def netpbm_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a Netpbm file of over 8 bits, which Pillow would stretch, and in colour round."""
    if image.mode == "F":
        return Levels.of(samples(file))
    decoder, _, start, arguments = image.tile[0]
    if decoder == "raw" or image.mode == "1":
        return Levels.of(samples(file).astype("u2")) if image.mode.startswith("I") else None
    if (white := arguments[-1]) <= 255 or image.mode not in ("I", "RGB"):
        return None
    file.seek(start)
    count = image.width * image.height * len(image.getbands())
    values = np.frombuffer(file.read(2 * count), ">u2", count) if decoder == "ppm" else file.read().split()[:count]
    shaped = np.array(values, np.uint16).reshape(image.height, image.width, -1)
    return replace(Levels.of(shaped, white.bit_length()), declared=(0, white))
