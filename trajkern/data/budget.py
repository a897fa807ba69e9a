"""Bounds the memory of threads that decode images."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition


class PixelBudget:
    """Limits the pixels being decoded at once, so that small images run side by side and the largest run alone."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._released = Condition()

    @contextmanager
    def reserve(self, pixels: int) -> Iterator[None]:
        """Waits until that many pixels are free, and holds them until the block ends."""
        pixels = min(pixels, self._total)
        with self._released:
            self._released.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._released:
                self._free += pixels
                self._released.notify_all()
