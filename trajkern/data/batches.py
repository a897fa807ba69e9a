"""Decodes image files on several threads, in bounded memory, and stacks them into batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Condition
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from trajkern.data.images import MAX_PIXELS, UnreadableImageError, read_image


class ImageBatch(NamedTuple):
    """Holds one batch. It starts with (inputs, labels), as `extract` and `Scorer.fit` expect.

    Attributes:
        inputs: The preprocessed images, stacked along the first axis.
        labels: The label of each image, or None.
        paths: Where each image came from.
    """

    inputs: Tensor
    labels: list[Any] | None
    paths: list[Path]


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


class ImageBatches:
    """Yields preprocessed images in the order given, with one batch in memory at a time.

    It can be iterated many times. Iterating raises `UnreadableImageError` for an image that cannot be read, unless
    `on_unreadable` is given, and `ValueError` if the preprocessed images of a batch differ in shape.

    Args:
        paths: The image files, or whatever else `read` takes.
        preprocess: The function that turns an RGB image into a tensor.
        labels: A label for each image.
        batch_size: The most images in a batch.
        on_unreadable: A function that receives the error of each unreadable image, which is then left out.
        read: The function that turns one of `paths` into an RGB image.

    Raises:
        ValueError: The batch size is below 1, or the numbers of images and labels differ.

    Example:
        >>> from PIL.Image import new
        >>> new("RGB", (8, 8), "red").save("red.png")
        >>> batches = ImageBatches(3 * ["red.png"], lambda image: torch.tensor(image.getpixel((0, 0))), batch_size=2)
        >>> [batch.inputs.tolist() for batch in batches]
        [[[255, 0, 0], [255, 0, 0]], [[255, 0, 0]]]
    """

    def __init__(
        self,
        paths: Sequence[Any],
        preprocess: Callable[[Image], Tensor],
        labels: Sequence[Any] | None = None,
        batch_size: int = 32,
        on_unreadable: Callable[[UnreadableImageError], None] | None = None,
        *,
        read: Callable[[Any], Image] = read_image,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"the batch size must be at least 1, not {batch_size}")
        if labels is not None and len(labels) != len(paths):
            raise ValueError(f"there are {len(paths)} images but {len(labels)} labels")
        self._paths, self._read_image = paths, read
        self._preprocess = preprocess
        self._labels = labels
        self._batch_size = batch_size
        self._on_unreadable = on_unreadable

    def __len__(self) -> int:
        """Returns the number of batches that there are if every image is readable."""
        return math.ceil(len(self._paths) / self._batch_size)

    def __iter__(self) -> Iterator[ImageBatch]:
        # Pillow decodes and resizes without the GIL, so threads serve as well as processes.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(self._paths), self._batch_size):
                inputs = self._read(range(start, min(start + self._batch_size, len(self._paths))), pool)
                if inputs:
                    yield self._stack(inputs)

    def _read(self, rows: range, pool: ThreadPoolExecutor) -> dict[int, Tensor]:
        budget = PixelBudget(MAX_PIXELS)
        jobs = {row: pool.submit(self._input, self._paths[row], budget) for row in rows}
        inputs = {}
        for row, job in jobs.items():
            try:
                inputs[row] = job.result()
            except UnreadableImageError as error:
                if self._on_unreadable is None:
                    raise
                self._on_unreadable(error)
        return inputs

    def _input(self, path: Any, budget: PixelBudget) -> Tensor:
        if self._read_image is not read_image:
            return self._preprocess(self._read_image(path))
        with ExitStack() as stack:  # until preprocessing has shrunk the image
            return self._preprocess(read_image(path, reserve=lambda size: stack.enter_context(budget.reserve(size))))

    def _stack(self, inputs: dict[int, Tensor]) -> ImageBatch:
        if len(shapes := {tuple(image.shape) for image in inputs.values()}) > 1:
            raise ValueError(f"preprocessing gave images of several shapes, {sorted(shapes)}: use a batch size of 1")
        labels = None if self._labels is None else [self._labels[row] for row in inputs]
        return ImageBatch(torch.stack(list(inputs.values())), labels, [self._paths[row] for row in inputs])
