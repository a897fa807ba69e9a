"""Reads a JPEG that holds every pixel but lacks its end marker, without changing Pillow's settings for the process."""

import io
from contextlib import suppress
from typing import IO

from PIL import Image

from trajkern.data.formats.pillow import open_image

_END, _SCAN, _PROGRESSIVE = b"\xff\xd9", b"\xff\xda", b"\xff\xc2"
_FILLERS = [64 * bytes([byte]) for byte in (0x00, 0xFE, 0x55, 0xAA)]


def with_jpeg_end(file: IO[bytes], image: Image.Image) -> IO[bytes] | None:
    """Returns a JPEG that lacks its end marker in a form that decodes, or None if it lacks pixels too.

    The decoder takes whatever follows for pixels. So it is given several endings, and must give one picture.
    """
    file.seek(0)
    data, is_progressive = file.read().removesuffix(b"\xff"), bool(image.info.get("progressive"))
    # Only a progressive file needs the marker, after which the decoder would fill missing rows with grey.
    first, *others = (io.BytesIO(data + filler + _END * is_progressive) for filler in _FILLERS)
    with suppress(OSError, ValueError, IndexError):
        if is_progressive and _finished_coefficients(data) != 64 * len(image.getbands()):
            return None
        pixels = open_image(first).tobytes()
        if all(open_image(other).tobytes() == pixels for other in others):
            return first
    return None


def _finished_coefficients(data: bytes) -> int:
    """Counts the coefficients whose last scan has begun.

    A file that is cut between two scans is valid to libjpeg, which decodes it blurred and gives no warning.
    """
    count = 0
    for scan in data.rpartition(_PROGRESSIVE)[2].split(_SCAN)[1:]:
        first, last, bits = scan[scan[1] - 3 : scan[1]]
        count += 0 if bits & 0xF else scan[2] * (last - first + 1)
    return count
