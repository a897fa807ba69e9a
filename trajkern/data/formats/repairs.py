"""Reads files that hold every pixel but that Pillow refuses, without changing Pillow's settings for the process."""

import io
from contextlib import suppress
from typing import IO

from PIL import Image, PngImagePlugin

from trajkern.data.formats.pillow import open_image

PNG_START = b"\x89PNG\r\n\x1a\n"
_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_JPEG_END, _JPEG_SCAN, _JPEG_PROGRESSIVE = b"\xff\xd9", b"\xff\xda", b"\xff\xc2"
_FILLERS = [64 * bytes([byte]) for byte in (0x00, 0xFE, 0x55, 0xAA)]


def without_long_text(file: IO[bytes]) -> IO[bytes]:
    """Returns a PNG without the chunks of text or profile that are over Pillow's limits."""
    kept, chunks = io.BytesIO(), PngImagePlugin.PngStream(file)
    file.seek(kept.write(PNG_START))
    kind = b""
    while kind != b"IEND":
        kind, start, length = chunks.read()
        try:
            if kind in _NOTES:
                chunks.call(kind, start, length)
        except ValueError:
            file.seek(start + length + 4)
        else:
            file.seek(start - 8)
            kept.write(file.read(length + 12))  # with its length, its kind and its checksum
    return kept


def with_jpeg_end(file: IO[bytes], image: Image.Image) -> IO[bytes] | None:
    """Returns a JPEG that lacks its end marker in a form that decodes, or None if it lacks pixels too.

    The decoder takes whatever follows for pixels. So it is given several endings, and must give one picture.
    """
    file.seek(0)
    data, is_progressive = file.read().removesuffix(b"\xff"), bool(image.info.get("progressive"))
    # Only a progressive file needs the marker, after which the decoder would fill missing rows with grey.
    first, *others = (io.BytesIO(data + filler + _JPEG_END * is_progressive) for filler in _FILLERS)
    with suppress(OSError, ValueError, IndexError):
        if is_progressive and _finished_coefficients(data) != 64 * len(image.getbands()):
            return None
        pixels = open_image(first).tobytes()
        if all(open_image(other).tobytes() == pixels for other in others):
            return first
    return None


def _finished_coefficients(data: bytes) -> int:
    """Counts the coefficients whose last scan has begun. A file that is cut between two scans decodes, but blurred."""
    count = 0
    for scan in data.rpartition(_JPEG_PROGRESSIVE)[2].split(_JPEG_SCAN)[1:]:
        first, last, bits = scan[scan[1] - 3 : scan[1]]
        count += 0 if bits & 0xF else scan[2] * (last - first + 1)
    return count
