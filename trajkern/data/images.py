"""Decode an image file into the 8-bit RGB picture that a viewer would show."""

import io
import os

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

# HEIC needs a Pillow plug-in. It is listed so that a phone's photographs are reported, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm"),
)
# Preprocessing enlarges the short side, which would turn a one-pixel strip into gigabytes.
MAX_ASPECT_RATIO = 1000


class UnreadableImageError(OSError):
    """An image file is damaged, too large, or of an unknown format."""


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The first frame in RGB, the right way up, with white behind whatever is transparent."""
    # Pillow goes by content, and would otherwise hand PostScript named .jpg to Ghostscript.
    formats = [name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES]
    try:
        with Image.open(path, formats=formats) as image:
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(
                    f"at {image.width}x{image.height}, one side is over {MAX_ASPECT_RATIO} times the other"
                )
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"cannot read {path}: it is not an image in a supported format") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data
        raise UnreadableImageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """`convert` would clip 16-bit levels to white, and round floating-point ones to black."""
    white = 1 if grey.mode == "F" else 65535
    levels = np.asarray(grey, dtype=np.float32)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels run from {levels.min():g} to {levels.max():g}, outside 0 to {white}")
    return Image.fromarray(np.rint(levels * (255 / white)).astype(np.uint8))
