"""Lays out rows of pictures and a histogram as one HTML file that needs no network."""

import base64
import io
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trajkern.core.errors import plain_text
from trajkern.core.overlays import overlay
from trajkern.data.scale import ImageScale, read_picture
from trajkern.io.pages import write_page

MOST_STRIPS = 24
"""A section shows no more findings than this, so that the page is small for any data set."""
NEIGHBOURS = 3

_SIDE, _QUALITY = 128, 70
_MOST_CHARACTERS = 160
_BINS, _RANGE = 50, 8
"""The first bin also holds the scores that are more than this many interquartile ranges below the lower quartile."""


class Item(NamedTuple):
    """An item is one input. A vector has no `image`. `heat` is a map to draw over it, and that map's threshold."""

    name: object
    label: object = None
    image: Path | None = None
    heat: tuple[Tensor, float] | None = None


class Strip(NamedTuple):
    """A strip shows an input beside those that it is compared with. `more` counts those that are left out."""

    note: str
    first: Item
    others: Sequence[Item]
    is_flagged: bool = False
    more: int = 0


class Section(NamedTuple):
    """`total` counts the findings, of which `strips` are the first."""

    anchor: str
    title: str
    text: str
    strips: Sequence[Strip]
    total: int


class _Histogram(NamedTuple):
    edges: list[float]
    counts: list[int]
    flagged: list[int]
    is_clipped: bool
    left_out: int


def write_report(
    path: Path,
    title: str,
    summary: Sequence[str],
    cautions: Sequence[str],
    sections: Sequence[Section],
    scores: Tensor,
    flags: Tensor,
    scale: ImageScale | None = None,
) -> None:
    """Writes the page. An image that can no longer be read is shown by its name alone."""
    thumbnail = cache(partial(_thumbnail, scale))
    items = [item for section in sections for strip in section.strips for item in (strip.first, *strip.others)]
    variables = {
        "title": title,
        "summary": summary,
        "cautions": cautions,
        "sections": sections,
        "histogram": _histogram(scores.double().numpy(), flags.numpy()),
        "missing": len({item.image for item in items if item.image and not thumbnail(item.image, item.heat)}),
    }
    write_page(path, __package__, variables, {"thumbnail": thumbnail, "short": _short, "plain": plain_text})


def _histogram(scores: np.ndarray, flags: np.ndarray) -> _Histogram | None:
    if not (is_finite := np.isfinite(scores)).any():
        return None
    scores, flags = scores[is_finite], flags[is_finite]
    low, high = np.quantile(scores, [0.25, 0.75])
    clipped = scores.clip(low - _RANGE * (high - low)) if high > low else scores
    margin = 1e-6 * max(1, np.abs(clipped).max())  # so that equal scores have a range too
    counts, edges = np.histogram(clipped, _BINS, (clipped.min() - margin, clipped.max() + margin))
    flagged = np.histogram(clipped[flags], edges)[0]
    is_clipped = bool(clipped.min() > scores.min())
    return _Histogram(edges.tolist(), counts.tolist(), flagged.tolist(), is_clipped, int((~is_finite).sum()))


def _thumbnail(image_scale: ImageScale | None, path: Path, heat: tuple[Tensor, float] | None = None) -> str | None:
    """Returns a small JPEG as a data URL, or None if the image has gone or cannot be read."""
    try:
        if not path.is_file():  # reading a pipe would block
            return None
        image = read_picture(path, image_scale)
    except OSError:
        return None
    scale = min(1, _SIDE / max(image.size))
    small = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))), reducing_gap=2)
    small = small if heat is None else overlay(small, *heat)
    small.info.clear()  # a comment would be copied, at any length
    small.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _short(value: object) -> str:
    """Returns a name as visible text. Of a long one it keeps the end, which tells files apart."""
    text = plain_text(str(value))
    return text if len(text) <= _MOST_CHARACTERS else f"…{text[-_MOST_CHARACTERS:]}"
