"""Opens and turns images with Pillow."""

from collections.abc import Callable
from typing import IO, Any

from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from trajkern.data.levels import Levels

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".png", ".bmp", ".gif", ".tif", ".tiff", ".btf"),
    *(".webp", ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
)
Admit = Callable[[int, int], None]
"""This gets an image's width and height before any pixel is decoded, and raises if they are too large."""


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


def orientation_of(image: Image.Image) -> object:
    """Returns an image's EXIF orientation, if it has one that can be read."""
    try:
        return image.getexif().get(Tag.Orientation)
    except MemoryError:
        raise
    except Exception:  # damaged EXIF spoils no pixel
        return None


def turned(levels: Levels, orientation: object) -> Levels:
    """Returns the levels the right way up, for an EXIF orientation from 1 to 8."""
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 6, 7), (2, 3, 7, 8)))
    flipped = levels.moved(lambda array: array[::rows, ::columns])
    return flipped.moved(lambda array: array.swapaxes(0, 1)) if orientation in (5, 6, 7, 8) else flipped


def raw_mode(image: Any) -> str:
    """Returns Pillow's name for the layout of the samples in a file that is not decoded yet, such as "RGB;16B"."""
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]
