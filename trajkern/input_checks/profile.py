"""Describes one input of a model over a whole fit, and tells what cannot have been prepared in the same way.

Unusual inputs are what a scorer is for, so a value outside the fit's range is no reason to warn. Only the marks of a
known mistake in preparing images are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLED_IMAGES = 4
_SAMPLED_PIXELS = 16  # along each side
_COLOUR_CHANNELS = (3, 4)
_MIN_LEVELS = 8  # so that a flat or two-tone image is not taken for evidence
_NORMALISED_RANGE = (-2.5, 3.0)  # holds black and white by ImageNet's, CLIP's, CIFAR's and MNIST's moments


@dataclass(frozen=True)
class Profile:
    """Holds what a fit saw of one input.

    Attributes:
        dtype: The dtype's name, such as "float32".
        shape: The sizes after the batch axis, with None for an axis that varied.
        low: The smallest finite value.
        high: The largest finite value.
        is_whole: Whether the values were whole numbers.
        is_8_bit: Whether they were multiples of 1/255, as the pixels of an image that was only scaled are.
    """

    dtype: str
    shape: tuple[int | None, ...]
    low: float
    high: float
    is_whole: bool
    is_8_bit: bool

    @staticmethod
    def restore(saved: dict[str, Any]) -> "Profile":
        shape = tuple(None if size is None else int(size) for size in saved["shape"])
        low, high = float(saved["low"]), float(saved["high"])
        if not np.isfinite([low, high]).all():
            raise ValueError(f"an input's range is from {low} to {high}")
        return Profile(str(saved["dtype"]), shape, low, high, bool(saved["is_whole"]), bool(saved["is_8_bit"]))

    def merge(self, other: "Profile") -> "Profile":
        pairs = zip(self.shape, other.shape, strict=False)
        return Profile(
            self.dtype,
            tuple(size if size == second else None for size, second in pairs),
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_whole and other.is_whole,
            self.is_8_bit and other.is_8_bit,
        )

    def __str__(self) -> str:
        sizes = ", ".join(["N", *("any" if size is None else str(size) for size in self.shape)])
        return f"{self.dtype} of shape ({sizes}), from {self.low:.3g} to {self.high:.3g}"

    @property
    def image_size(self) -> tuple[int | None, ...] | None:
        """This is the height and width, if the input is of images. One channel must be square, unlike a spectrogram."""
        if len(self.shape) == 3:
            for channels, size in ((self.shape[0], self.shape[1:]), (self.shape[2], self.shape[:2])):
                if channels in _COLOUR_CHANNELS or (channels == 1 and size[0] is not None and size[0] == size[1]):
                    return size
        return None

    @property
    def _black(self) -> int:
        """This is the level of black, if images ran from 0 or -1 to 1. Only the first scale has even levels."""
        return 0 if self.low >= 0 and any(round(255 * each) % 2 == 0 for each in (self.low, self.high)) else -1

    def dtype_problem(self, dtype: torch.dtype) -> str | None:
        # Floats of any precision are cast, and whole numbers mean the same in any dtype.
        return None if self.is_whole or dtype.is_floating_point else f"is {dtype_name(dtype)}"

    def shape_problem(self, shape: Sequence[int]) -> str | None:
        sizes = tuple(shape[1:])
        if sizes == self.shape or len(sizes) != len(self.shape):  # the recorder refuses another rank
            return None
        changed = [size for size, found in zip(self.shape, sizes, strict=True) if size not in (None, found)]
        if (image_size := self.image_size) is None:
            differs = len(changed) > 1  # one axis may be a length, even if the fit's were padded alike
        elif None in image_size:
            differs = any(size not in sizes for size in changed)  # the shorter side may be either
        else:
            differs = bool(changed)
        return f"has the shape {tuple(shape)}" if differs else None

    def range_problem(self, pixels: np.ndarray) -> str | None:
        """Judges a sample of a batch of images."""
        flat = pixels.ravel()
        low, high = flat.item(flat.argmin()), flat.item(flat.argmax())  # `min` takes longer to set up than to run
        reach = max(1, -self.low, self.high)
        is_scaled = self.is_8_bit and not self.is_whole and reach == 1
        is_unscaled = self.low >= 0 and 128 <= self.high <= 256

        # Normalising 0 to 255 by mistake gives up to some thousands. Wide noise also goes far below zero.
        if max(64, 16 * reach) < high < 5000 and low > -high / 16 and (high - low > 32 or high == 255):
            return f"has values up to {high:.4g}, as if it was not divided by 255"
        if not _NORMALISED_RANGE[0] <= low < high <= _NORMALISED_RANGE[1]:
            return None
        if low >= 0 and high <= 1:
            if (is_unscaled or self.low < -0.25) and _looks_only_scaled(pixels):
                advice = "divided by 255 once too often" if is_unscaled else "not normalised"
                return f"has 8-bit levels from 0 to 1, as if it was {advice}"
        elif (is_unscaled and low < -0.25) or (is_scaled and (low < self._black - 0.75 or high > 2)):
            return f"has values from {low:.3g} to {high:.3g}, as if it was normalised in another way"
        return None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def sample_pixels(images: Tensor) -> Tensor:
    """Returns a view of at most a few thousand values, spread over a batch of images."""
    return images.detach()[_grid(tuple(images.shape))]


def sample_on_host(images: Tensor) -> np.ndarray:
    """Returns the same values in float32, and waits for them if they are on another device."""
    try:
        return images.numpy()[_grid(tuple(images.shape))].astype(np.float32)  # NumPy slices faster
    except (RuntimeError, TypeError):  # such as bfloat16, a gradient, or an Apple GPU
        return sample_pixels(images).cpu().float().numpy()


@lru_cache(64)
def _grid(shape: tuple[int, ...]) -> tuple[slice, ...]:
    limits = (_SAMPLED_IMAGES, *3 * (_SAMPLED_PIXELS,))
    return tuple(slice(None, None, -(-size // limit)) for size, limit in zip(shape, limits, strict=True))


def _looks_only_scaled(pixels: np.ndarray) -> bool:
    scaled = 255 * pixels
    levels = np.rint(scaled)
    if np.abs(scaled - levels).max() > 1e-3:
        return False
    # A pale image that was normalised to run from -1 to 1 lies on these levels too, but only on the odd ones.
    return len(np.unique(levels[levels % 2 == 0])) >= _MIN_LEVELS
