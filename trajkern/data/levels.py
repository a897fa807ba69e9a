"""Holds the levels of an image that has more than 8 bits, inside an image that Pillow's users can use as any other."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from trajkern.core.errors import ImageFileWarning

FLOAT, BYTE = "float", "uint8"
MOST_CLIPPED = 0.01
"""A warning is given if more than this share of an image lies outside black and white."""
_LEAST_CONTRAST = 1 / 8


def range_of(depth: str) -> tuple[float, float]:
    """Returns the lowest and the highest level of a depth such as "uint12" or "int16". Floats run from 0 to 1."""
    if depth == FLOAT:
        return 0, 1
    count = 2 ** int(depth.removeprefix("u").removeprefix("int"))
    return (0, count - 1) if depth.startswith("u") else (-count // 2, count // 2 - 1)


@dataclass(frozen=True, eq=False)
class Levels:
    """Holds a file's own numbers, as (height, width, 1 or 3), and what the file says that they mean."""

    values: np.ndarray
    depth: str
    declared: tuple[float, float]
    opacity: np.ndarray | None = None
    """This runs from 0 to 1, and has the shape (height, width)."""
    is_inverted: bool = False
    """This is True if the lowest level is shown as white."""

    @staticmethod
    def of(samples: np.ndarray, bits: int | None = None, *, is_premultiplied: bool = False) -> "Levels":
        """Takes grey or RGB samples, of which a second or a fourth channel is the opacity."""
        if samples.dtype.kind not in "uif":
            raise ValueError(f"its samples are {samples.dtype}, which is no picture")
        kind, bits = "uint" if samples.dtype.kind == "u" else "int", bits or 8 * samples.itemsize
        declared = range_of(depth := FLOAT if samples.dtype.kind == "f" else f"{kind}{bits}")
        if (samples := np.atleast_3d(samples)).shape[2] in (1, 3):
            return Levels(samples, depth, declared)
        values, opacity = samples[..., :-1], (samples[..., -1] / np.float32(declared[1])).clip(0, 1)
        if is_premultiplied:
            values = values / np.maximum(opacity, 1e-6)[..., None]
        return Levels(values, depth, declared, np.nan_to_num(opacity))

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Levels":
        """Returns the levels after `move` has turned or cropped them."""
        return replace(self, values=move(self.values), opacity=None if self.opacity is None else move(self.opacity))

    def planes(self, black: float, white: float) -> Iterator[np.ndarray]:
        """Yields each channel in float32, from 0 for black to 255 for white. A NaN is black."""
        wide = np.float32 if self.values.itemsize <= 2 else np.float64
        for channel in range(self.values.shape[2]):
            plane: np.ndarray = self.values[..., channel].astype(wide, order="C")
            plane -= black
            plane /= (white - black) / 255
            plane = np.fmin(np.fmax(255 - plane if self.is_inverted else plane, 0), 255)
            if self.opacity is not None:
                plane = plane * self.opacity + 255 * (1 - self.opacity)
            yield plane.astype(np.float32, copy=False)

    def picture(self, black: float, white: float) -> Image.Image:
        """Returns the levels rounded to 8-bit RGB."""
        planes = [Image.fromarray(np.rint(plane).astype(np.uint8)) for plane in self.planes(black, white)]
        return Image.merge("RGB", planes * (3 // len(planes)))

    def share_outside(self, black: float, white: float) -> float:
        """Returns the share of the visible levels that are below black, above white, or NaN."""
        outside = ~((self.values >= black) & (self.values <= white))
        if self.opacity is not None:
            outside[self.opacity == 0] = False
        return np.count_nonzero(outside) / outside.size

    def is_flat(self, black: float, white: float) -> bool:
        """Tells whether the levels differ, but by a small part of the way from black to white."""
        spread = float(np.fmax.reduce(self.values, None)) - float(np.fmin.reduce(self.values, None))
        return 0 < spread < _LEAST_CONTRAST * (white - black)


class DeepImage(Image.Image):
    """This is an RGB image that also keeps its file's levels. Its 8-bit pixels are made when they are first used."""

    def __init__(self, levels: Levels, name: str = "an image", earlier: Callable[[], Image.Image] | None = None):
        super().__init__()
        self._mode, self._size = "RGB", (levels.values.shape[1], levels.values.shape[0])
        self.readonly = 1  # Pillow clears this when it changes an image in place
        self._levels, self._has_pixels, self.name = levels, False, name
        self.earlier = earlier
        """This decodes the file as it was decoded before scorers had a scale."""

    def load(self) -> Any:
        if not self._has_pixels:
            self.im, self._has_pixels = _unscaled_picture(self._levels).im, True
        return super().load()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.readonly:
            return Image.frombytes, (self.mode, self.size, self.tobytes())
        return DeepImage, (self._levels, self.name, self.earlier)


def levels_of(image: Image.Image) -> Levels | None:
    """Returns the levels that an image has kept or that its mode holds, or None if 8 bits are all that it has."""
    if isinstance(image, DeepImage):
        return image._levels if image.readonly else None
    if not image.mode.startswith(("I", "F")):
        return None
    # Pillow opens some 16-bit files in its 32-bit mode.
    levels = Levels.of(np.asarray(image))
    return replace(levels, depth="uint16", declared=range_of("uint16")) if image.mode == "I" else levels


def _unscaled_picture(levels: Levels) -> Image.Image:
    """Returns the picture by the declared range, and warns if that loses much of it."""
    is_16_bit = levels.declared == range_of("uint16")
    if levels.depth in ("int16", "int32", "uint32"):  # as Pillow's own 32-bit mode, these mostly hold 16 bits
        is_16_bit = levels.share_outside(0, 65535) == 0
    black, white = (0, 65535) if is_16_bit else levels.declared
    if levels.depth != BYTE and (levels.is_flat(black, white) or levels.share_outside(black, white) > MOST_CLIPPED):
        warnings.warn(
            f"an image of {levels.depth} levels was rounded to 8 bits with black at {black:g} and white at {white:g}, "
            "which loses most of its detail: preprocess it with trajkern.data.choose_scale(paths).applied_to(transform)"
            ", or with a loaded scorer's own `preprocess`",
            ImageFileWarning,
            stacklevel=1,  # so that it is shown once
        )
    if is_16_bit and levels.values.dtype.kind != "f":  # the high byte, as Pillow takes of 16-bit colour
        return replace(levels, values=(levels.values >> 8).clip(0, 255).astype(np.uint8)).picture(0, 255)
    return levels.picture(black, white)
