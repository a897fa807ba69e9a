"""Reads HEIC, and the depth and the crop of AVIF and JPEG 2000, with the libraries of the `images` extra."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL.ExifTags import Base as Tag

from trajkern.core.optional import import_optional
from trajkern.data.formats.pillow import samples, turned
from trajkern.data.levels import Levels

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_AV1_SETTINGS, _JPEG_2000_SETTINGS = b"av1C\x81", b"\xff\x4f\xff\x51"
"""Pillow does not tell either format's depth, which lies at a fixed place after these."""


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start and b"avis" not in start


def heic_levels(file: IO[bytes], admit: Callable[[int, int], None]) -> Levels:
    """Returns the levels of the primary image, which libheif has cropped and turned."""
    image = _open_heif(file)
    admit(*image.size)
    values = np.asarray(image)[:, : image.size[0]]
    return Levels.of(values, image.info["bit_depth"], is_premultiplied=image.premultiplied_alpha)


def avif_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of an AVIF that has over 8 bits or a crop, both of which Pillow drops, and else None."""
    file.seek(0)
    header = (data := file.read()).partition(b"mdat")[0]
    flags = header.partition(_AV1_SETTINGS)[2][1:2] or b"\0"
    bits, is_cropped = 8 if not flags[0] & 0x40 else 12 if flags[0] & 0x20 else 10, b"clap" in header
    if bits == 8 and not is_cropped:
        return None
    # libheif's wheels cannot decode AV1, but they read the container.
    steps = _open_heif(file)._c_image.transformations if is_cropped else ()
    orientation = image.getexif().get(Tag.Orientation)
    if bits == 8:
        levels = Levels.of(np.asarray(image))
    else:
        levels = Levels.of(import_optional("imagecodecs").avif_decode(data, index=0), bits)
    if borders := next((step[1:5] for step in steps if step[0] == "clap"), None):
        left, top, right, bottom = borders  # the format crops before it turns
        levels = levels.moved(lambda array: array[top : image.height - bottom, left : image.width - right])
    return turned(levels, orientation)


def jpeg_2000_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a JPEG 2000 file of over 8 bits, or None for any other."""
    file.seek(0)
    depth = (data := file.read()).partition(_JPEG_2000_SETTINGS)[2][38:39] or b"\0"
    if (bits := (depth[0] & 0x7F) + 1) <= 8 or image.mode == "CMYK":
        return None
    if image.mode == "I;16" and bits <= 16 and not depth[0] & 0x80:  # Pillow shifts unsigned grey up to 16 bits
        return Levels.of(samples(file) >> (16 - bits), bits)
    return Levels.of(import_optional("imagecodecs").jpeg2k_decode(data), bits)


def _open_heif(file: IO[bytes]) -> Any:
    file.seek(0)
    heif = import_optional("pillow_heif", "pillow-heif").open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    return heif[heif.primary_index]
