"""Generates NINCO's 17 synthetic unit tests, which are images that any detector should reject."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

_LOW_FREQUENCIES = (10, 15, 25, 40, 60, 85)
_STRIPE_COUNTS = (4, 5, 7, 10, 15, 20)
_SIDE_OF_A_PHOTOGRAPH = 375
"""NINCO's lengths are in pixels of an ImageNet image, whose short side is about this long."""


class _Canvas:
    """Draws one (H, W, 3) image of levels in [0, 1], which has the size of `source`."""

    def __init__(self, source: np.ndarray, random: np.random.Generator) -> None:
        self.source, self.shape, self.random = source, source.shape, random

    def pick(self, *options: Any) -> Any:
        return self.random.choice(options)

    def noise(self) -> np.ndarray:
        return self.random.random(self.shape)

    def shuffled(self) -> np.ndarray:
        return self.random.permutation(self.source.reshape(-1, 3)).reshape(self.shape) / 255

    def blurred(self, levels: np.ndarray, *sigmas: float) -> np.ndarray:
        """Applies a Gaussian filter with wrap-around borders, whose width is in proportion to the image's."""
        sigma = self.pick(*sigmas) * min(self.shape[:2]) / _SIDE_OF_A_PHOTOGRAPH
        frequencies = np.fft.fftfreq(self.shape[0])[:, None] ** 2 + np.fft.rfftfreq(self.shape[1]) ** 2
        gain = np.exp(-2 * (np.pi * sigma) ** 2 * frequencies)[:, :, None]
        return np.fft.irfft2(np.fft.rfft2(levels, axes=(0, 1)) * gain, self.shape[:2], axes=(0, 1))

    def stripes(self, colours: np.ndarray, axis: int) -> np.ndarray:
        length = self.shape[axis]
        stripe = np.minimum(np.arange(length) // max(1, length // len(colours)), len(colours) - 1)
        return np.expand_dims(colours[stripe], 1 - axis)

    def colours(self, *counts: int) -> np.ndarray:
        return self.random.random((self.pick(*counts), 3))

    def stretched(self, axes: tuple[int, ...]) -> np.ndarray:
        levels = self.blurred(self.noise(), *_LOW_FREQUENCIES)
        return (levels - levels.min(axes)) / np.ptp(levels, axes).clip(1e-12)

    def colour_range(self) -> np.ndarray:
        levels = self.blurred(self.noise(), *_LOW_FREQUENCIES)
        low, high = np.percentile(levels, [2.5, 97.5], axis=(0, 1))
        return self.colours(1) + 2 * self.random.uniform(0.1, 0.3) * (levels - low) / (high - low).clip(1e-12)

    def blobs(self) -> np.ndarray:
        levels = self.blurred(1.0 * (self.noise() < 0.7), 1.5, 2, 2.5, 3, 3.5, 4)
        return levels * (levels >= 0.75)


_PATTERNS: dict[str, Callable[[_Canvas], Any]] = {
    "uni": _Canvas.noise,
    "Gaussian": lambda c: c.random.normal(0.5, c.pick(0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5), c.shape),
    "Rademacher": lambda c: c.noise().round(),
    "pixel_perm": _Canvas.shuffled,
    "low_freq_pixel_perm": lambda c: c.blurred(c.shuffled(), 1, 1.5, 2, 3, 4, 6, 8),
    "black": lambda _: 0,
    "white": lambda _: 1,
    "grey": lambda c: c.random.random(),
    "monochrome": lambda c: c.colours(1),
    "tricolour": lambda c: c.stripes(c.colours(3), c.pick(0, 1)),
    "tricolour_primary": lambda c: c.stripes(c.colours(3).round(), c.pick(0, 1)),
    "horizontal_stripes": lambda c: c.stripes(c.colours(*_STRIPE_COUNTS), 0),
    "vertical_stripes": lambda c: c.stripes(c.colours(*_STRIPE_COUNTS), 1),
    "low_freq": lambda c: c.stretched((0, 1, 2)),
    "low_freq_channelfullscale": lambda c: c.stretched((0, 1)),
    "low_freq_colorrange": _Canvas.colour_range,
    "blobs": _Canvas.blobs,
}

UNIT_TESTS = tuple(_PATTERNS)


def unit_test_image(name: str, index: int, sources: Sequence[Image.Image], seed: int = 0) -> Image.Image:
    """Returns image `index` of a test. Its size, and in two tests its pixels, come from one of the ID `sources`."""
    if name not in _PATTERNS:
        raise ValueError(f"there is no unit test {name!r}: choose from {', '.join(UNIT_TESTS)}")
    random = np.random.default_rng([seed, UNIT_TESTS.index(name), index])
    canvas = _Canvas(np.asarray(sources[int(random.integers(len(sources)))].convert("RGB")), random)
    levels = np.broadcast_to(_PATTERNS[name](canvas), canvas.shape)
    # Truncated, as NINCO's are; the margin keeps k / 255 at level k.
    image = Image.fromarray((255 * levels.clip(0, 1) + 1e-9).astype(np.uint8))
    if index % 2:  # NINCO saves every other image as a JPEG
        image.save(file := io.BytesIO(), "JPEG")
        return Image.open(file).convert("RGB")
    return image
