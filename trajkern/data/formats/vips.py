"""Reads with libvips: PNG that Pillow rounds or refuses, the samples of TIFF, and the headers of HEIC and AVIF."""

from contextlib import suppress
from typing import IO, Any

import numpy as np

from trajkern.data.formats.pillow import Admit, orientation_of, raw_mode, turned
from trajkern.data.levels import Levels

_TYPES = {"uchar": "u1", "char": "i1", "ushort": "u2", "short": "i2", "uint": "u4", "int": "i4"}
_TYPES |= {"float": "f4", "double": "f8"}


def is_heif(start: bytes) -> bool:
    """Tells whether a file that starts so is a HEIF container, as HEIC and AVIF are."""
    import pyvips

    loader = pyvips.vips_lib.vips_foreign_find_load_buffer(start, len(start))
    pyvips.vips_lib.vips_error_clear()
    return bool(loader) and b"Heif" in pyvips.ffi.string(loader)


def holds_av1(file: IO[bytes]) -> bool:
    import pyvips

    with suppress(pyvips.Error):
        return opened("heif", file).get("heif-compression") == "av1"
    return False


def opened(kind: str, file: IO[bytes], **options: Any) -> Any:
    """Reads the header of a "png", "heif" or "tiff" file."""
    import pyvips

    file.seek(0)
    load = getattr(pyvips.Image, f"{kind}load_buffer")
    # Of a TIFF, libvips takes a part that it cannot decode for a mere warning, and fills it with black.
    return load(file.read(), access="sequential", fail_on="warning" if kind == "tiff" else "error", **options)


def samples(header: Any) -> np.ndarray:
    """Decodes in this thread. `header.numpy()` would start libvips's threads, and a forked worker would then hang."""
    import pyvips

    data = pyvips.Region.new(header).fetch(0, 0, header.width, header.height)
    return np.frombuffer(data, _TYPES[header.format]).reshape(header.height, header.width, header.bands)


def png_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a 16-bit PNG, or None for any other."""
    if ";16" not in raw_mode(image):
        return None
    return turned(Levels.of(samples(opened("png", file))), orientation_of(image))


def long_png_levels(file: IO[bytes], admit: Admit) -> Levels:
    """Returns the levels of a PNG whose text or profile is over Pillow's limits, which are global settings."""
    header = opened("png", file)
    admit(header.width, header.height)
    return turned(Levels.of(samples(header)), header.get_typeof("orientation") and header.get("orientation"))
