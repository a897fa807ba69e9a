"""Reads HEIC, and the depth and the crop of AVIF and JPEG 2000, with the libraries of the `images` extra."""

from typing import IO, Any

import numpy as np

from trajkern.core.optional import import_optional
from trajkern.data.formats import vips
from trajkern.data.formats.pillow import Admit, orientation_of, turned
from trajkern.data.levels import Levels


def heic_levels(file: IO[bytes], admit: Admit) -> Levels:
    """Returns the levels of the primary image, which libheif has cropped and turned."""
    if vips.holds_av1(file):
        raise ValueError("it is an AVIF that is damaged, or that needs a newer Pillow: pip install --upgrade pillow")
    image = _primary_image(file)
    admit(*image.size)
    values = np.asarray(image)[:, : image.size[0]]
    return Levels.of(values, image.info["bit_depth"], is_premultiplied=image.premultiplied_alpha)


def avif_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of an AVIF that has over 8 bits or a crop, both of which Pillow drops, and else None.

    The pixels come from libavif, since libheif misreads grey of limited range, and opacity that is turned or cropped.
    """
    header = vips.opened("heif", file)
    bits, is_cropped = header.get("bits-per-sample"), header.width * header.height != image.width * image.height
    if bits == 8 and not is_cropped:
        return None
    if bits == 8:
        levels = Levels.of(np.asarray(image))
    elif image.is_animated:  # imagecodecs corrupts its memory on one frame of several
        raise ValueError(f"it is an animation of {bits} bits")
    else:
        file.seek(0)
        levels = Levels.of(import_optional("imagecodecs").avif_decode(file.read()), bits)
    if is_cropped:  # no library has a public name for the crop's place
        left, top, right, bottom = next(x[1:5] for x in _primary_image(file)._c_image.transformations if x[0] == "clap")
        levels = levels.moved(lambda array: array[top : image.height - bottom, left : image.width - right])
    return turned(levels, orientation_of(image))


def jpeg_2000_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a JPEG 2000 file of over 8 bits, or None for any other."""
    packages = "pylibjpeg-openjpeg imagecodecs"  # the first tells the depth, and the second converts colours
    file.seek(0)
    bits = import_optional("openjpeg", packages).get_parameters(data := file.read())["precision"]
    if bits <= 8 or image.mode == "CMYK":
        return None
    return Levels.of(import_optional("imagecodecs", packages).jpeg2k_decode(data), bits)


def _primary_image(file: IO[bytes]) -> Any:
    file.seek(0)
    heif = import_optional("pillow_heif", "pillow-heif").open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    return heif[heif.primary_index]
