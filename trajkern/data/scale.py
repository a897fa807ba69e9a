"""Says which of a data set's levels are black and white, and gives a model its images by that scale."""

import math
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from trajkern.core.cautions import caution
from trajkern.core.errors import ImageFileWarning, plain_text
from trajkern.data.float_steps import FloatPreprocess, float_form
from trajkern.data.images import UnreadableImageError, read_image, to_rgb
from trajkern.data.levels import BYTE, FLOAT, MOST_CLIPPED, DeepImage, Levels, levels_of, range_of
from trajkern.data.preprocessing import Preprocess

_DEPTH = re.compile(rf"{FLOAT}|u?int([1-9]|[1-5]\d|6[0-4])")
_LARGEST = 1e30


@dataclass(frozen=True)
class ImageScale:
    """Names the levels that are black and white in every image of one depth. Levels beyond them are clipped.

    An image of another depth goes by the range that its file declares, and floats by 0 to 1.

    Attributes:
        black: The level that the model sees as black.
        white: The level that it sees as white.
        depth: The files that the scale is for: "float", or a name such as "uint16", "uint12" or "int16".

    Raises:
        ValueError: `black` is not below `white`, either is not finite, or `depth` is no such name.

    Examples:
        >>> image = Image.fromarray(np.full((2, 2), 200, np.uint16))
        >>> ImageScale(0, 1000).picture(image).getpixel((0, 0))
        (51, 51, 51)
    """

    black: float
    white: float
    depth: str = "uint16"

    def __post_init__(self) -> None:
        if not (-_LARGEST < self.black < self.white < _LARGEST and math.isfinite(255 / (self.white - self.black))):
            raise ValueError(f"an image scale needs a finite black below its white, not {self.black} and {self.white}")
        if not _DEPTH.fullmatch(self.depth):
            raise ValueError(f"an image scale's depth is 'float', or such as 'uint16' or 'int16', not {self.depth!r}")
        for name in ("black", "white"):  # NumPy's numbers cannot be saved
            object.__setattr__(self, name, float(getattr(self, name)))

    def __str__(self) -> str:
        return f"{self.depth} levels from {self.black:.10g} (black) to {self.white:.10g} (white)"

    def applied_to(self, preprocess: Preprocess) -> Preprocess:
        """Makes a preprocessing that applies this scale first, and rounds no level to 8 bits.

        Args:
            preprocess: The function that turns an RGB image into the model's input. If `Scorer.save` could not
                describe it, it gets the scaled picture in 8 bits, with a warning.

        Returns:
            A function of the images that `read_image` gives. `Scorer.save` keeps it with its scale.
        """
        return ScaledPreprocess(unscaled(preprocess), self)

    def picture(self, image: Image.Image) -> Image.Image:
        """Shows an image as the model sees it.

        Args:
            image: What `read_image` gave.

        Returns:
            The picture by this scale, in 8-bit RGB.
        """
        levels = self._levels(image)
        return image if levels is None else levels.picture(*self._window(levels))

    def _levels(self, image: Image.Image) -> Levels | None:
        """Returns an image's levels, or None if it and this scale are both of plain 8 bits."""
        if (levels := levels_of(image)) is None and self != EIGHT_BITS:
            return Levels.of(np.asarray(to_rgb(image)))
        return levels

    def _window(self, levels: Levels) -> tuple[float, float]:
        return (self.black, self.white) if levels.depth == self.depth else levels.declared


class _HighByte(ImageScale):
    """This stands for the decoding of a scorer that was saved before there were scales."""

    def __str__(self) -> str:
        return "the high byte of 16-bit levels"

    def picture(self, image: Image.Image) -> Image.Image:
        if isinstance(image, DeepImage) and image.earlier and levels_of(image):
            with suppress(UnreadableImageError):  # such a file had no score to keep
                return image.earlier()
        return image


EIGHT_BITS, HIGH_BYTE = ImageScale(0, 255, BYTE), _HighByte(0, 65535)


class ScaledPreprocess:
    """Applies a scale and then a preprocessing. It warns once of each way in which an image does not suit the scale."""

    def __init__(self, preprocess: Preprocess, scale: ImageScale) -> None:
        self.preprocess, self.scale = preprocess, scale
        self._warned: dict[str, object] = {}

    def __call__(self, image: Image.Image) -> Tensor:
        if self.scale == HIGH_BYTE:
            if levels_of(image):
                self._warn(
                    image,
                    "old",
                    "is read in 8 bits and without any crop, as this scorer's fit read its images before files kept "
                    "an image scale: fit again to keep the detail",
                )
            return self.preprocess(self.scale.picture(image))
        if (levels := self.scale._levels(image)) is None:
            return self.preprocess(image)
        window = self.scale._window(levels)
        self._check(image, levels, *window)
        # A copy of an 8-bit image in a deeper file scores exactly as that image does.
        if self.scale == EIGHT_BITS and all(np.abs(x - np.rint(x)).max() < 1e-4 for x in levels.planes(*window)):
            return self.preprocess(levels.picture(*window))
        if self._on_floats is not None:
            return self._on_floats(levels.planes(*window))
        if levels.depth != BYTE:
            self._warn(
                image,
                "rounded",
                "is scaled, but then rounded to 8 bits, since this preprocessing cannot be run on floats: to keep "
                "every level, use transforms of torchvision or timm that resize, crop, pad and normalise",
            )
        return self.preprocess(levels.picture(*window))

    def __repr__(self) -> str:
        return f"{self.preprocess!r} of {self.scale}"

    def __reduce__(self) -> tuple[Any, ...]:
        return ScaledPreprocess, (self.preprocess, self.scale)

    @cached_property
    def _on_floats(self) -> FloatPreprocess | None:
        return float_form(self.preprocess)

    def _check(self, image: Image.Image, levels: Levels, black: float, white: float) -> None:
        is_stretched = (self.scale.black, self.scale.white) != range_of(self.scale.depth)
        if levels.depth != self.scale.depth and (
            is_stretched or (levels.depth != BYTE and levels.is_flat(black, white))
        ):
            self._warn(
                image,
                f"depth {levels.depth}",
                f"has {levels.depth} levels, so it goes by their range, {black:g} to {white:g}, and not by the fit's "
                f"scale, which is for {self.scale}",
            )
        if "clipped" not in self._warned and (share := levels.share_outside(black, white)) > MOST_CLIPPED:
            self._warn(
                image,
                "clipped",
                f"has {share:.0%} of its levels outside {black:.10g} to {white:.10g}, or NaN, and the model sees those "
                "as plain black or white: if such levels are normal, fit with a wider --image-scale",
            )

    def _warn(self, image: Image.Image, kind: str, message: str) -> None:
        if self._warned.setdefault(kind, token := object()) is token:  # one step, as threads share this
            name = image.name if isinstance(image, DeepImage) else "an image"
            caution(plain_text(f"{name} {message}. Further images like it are not named"), ImageFileWarning)


def scale_of(preprocess: object) -> ImageScale | None:
    return preprocess.scale if isinstance(preprocess, ScaledPreprocess) else None


def read_picture(path: str | os.PathLike[str], scale: ImageScale | None) -> Image.Image:
    """Reads an image in order to show it as the model sees it."""
    image = read_image(path)
    return image if scale is None else scale.picture(image)


def unscaled(preprocess: Any) -> Any:
    """Returns a preprocessing without the scale that was applied to it."""
    return preprocess.preprocess if isinstance(preprocess, ScaledPreprocess) else preprocess


def one_scale(*scales: ImageScale | None) -> ImageScale | None:
    """Returns the scale that all have that have any, and raises if they differ."""
    known = list(dict.fromkeys(filter(None, scales)))
    if len(known) > 1:
        raise ValueError(
            f"the fit's images go by {known[0]}, but these by {known[1]}: one scale must serve for all, so "
            "prepare them with scorer.image_scale.applied_to(transform)"
        )
    return known[0] if known else None


def dump_scale(scale: ImageScale | None) -> dict[str, Any]:
    """Returns the entry for a file's description. A file from before scales has none, also when it is saved again."""
    return {} if scale == HIGH_BYTE else {"image_scale": scale and asdict(scale)}


def restore_scale(description: dict[str, Any]) -> ImageScale | None:
    if "image_scale" not in description:
        return HIGH_BYTE
    return None if description["image_scale"] is None else ImageScale(**description["image_scale"])
