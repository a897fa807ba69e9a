"""Reads the levels of Netpbm files with netpbmfile."""

import io
from dataclasses import replace
from typing import IO, Any

import numpy as np

from trajkern.data.formats.pillow import raw_mode
from trajkern.data.levels import Levels


def netpbm_levels(file: IO[bytes], image: Any) -> Levels | None:
    """Returns the levels of a file of over 8 bits, which Pillow would stretch, and in colour round."""
    if image.mode == "F":
        return Levels.of(np.asarray(image))
    if image.mode not in ("I", "RGB") or (image.tile[0][0], raw_mode(image)) == ("raw", "RGB"):
        return None
    from netpbmfile import NetpbmFile

    file.seek(0)
    netpbm = NetpbmFile(io.BytesIO(file.read()))  # it closes a file that it refuses
    if (white := netpbm.maxval) <= 255:
        return None
    first = netpbm.asarray().reshape(-1, image.height, image.width, netpbm.depth)[0]
    return replace(Levels.of(first.astype(np.uint16), white.bit_length()), declared=(0, white))
