"""Decodes image files on several threads, in bounded memory, and stacks them into batches."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from pathlib import Path
from threading import Condition
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from trajkern.data.images import MAX_PIXELS, UnreadableImageError, read_image
from trajkern.data.scale import ImageScale, scale_of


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
    """Yields preprocessed images in the order given, in bounded memory.

    It can be iterated many times. Iterating raises `UnreadableImageError` for an image that cannot be read, unless
    `on_unreadable` is given, and `ValueError` if the preprocessed images of a batch differ in shape.

    Args:
        paths: The image files, or whatever else `read` takes.
        preprocess: The function that turns an RGB image into a tensor.
        labels: A label for each image.
        batch_size: The most images in a batch.
        on_unreadable: A function that receives the error of each unreadable image, which is then left out.
        read: The function that turns one of `paths` into an RGB image.
        prefetch: Whether to decode the next batch while the caller works on this one.

    Raises:
        ValueError: The batch size is below 1, or the numbers of images and labels differ.

    Examples:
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
        prefetch: bool = False,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"the batch size must be at least 1, not {batch_size}")
        if labels is not None and len(labels) != len(paths):
            raise ValueError(f"there are {len(paths)} images but {len(labels)} labels")
        self._paths, self._read_image = paths, read
        self._preprocess = preprocess
        self._labels = labels
        self._batch_size = batch_size
        self._on_unreadable, self._prefetch = on_unreadable, prefetch

    @property
    def image_scale(self) -> ImageScale | None:
        """Returns the scale that the preprocessing applies, if any. A scorer that is fitted on the batches keeps it."""
        return scale_of(self._preprocess)

    def __len__(self) -> int:
        """Returns the number of batches that there are if every image is readable."""
        return math.ceil(len(self._paths) / self._batch_size)

    def __iter__(self) -> Iterator[ImageBatch]:
        budget, count = PixelBudget(MAX_PIXELS), len(self._paths)
        # Pillow decodes and resizes without the GIL, so threads serve as well as processes.
        pool = ThreadPoolExecutor(torch.get_num_threads())
        started: deque[tuple[dict[int, Future[Tensor]], Future[ImageBatch | None]]] = deque()
        try:
            for start in range(0, count, self._batch_size):
                rows = range(start, min(start + self._batch_size, count))
                # In the caller's context, so that a fit keeps the warnings of its images.
                jobs = {row: pool.submit(copy_context().run, self._input, self._paths[row], budget) for row in rows}
                started.append((jobs, pool.submit(self._stack, jobs)))  # it starts last, so it blocks none of them
                if len(started) > self._prefetch:
                    yield from self._finished(*started.popleft())
            while started:
                yield from self._finished(*started.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _finished(self, jobs: dict[int, Future[Tensor]], stacked: Future[ImageBatch | None]) -> list[ImageBatch]:
        """Reports a batch's errors in the caller's thread and in order, and returns the batch unless it is empty."""
        for job in jobs.values():
            if (error := job.exception()) is not None:
                if not isinstance(error, UnreadableImageError):
                    raise error
                if self._on_unreadable is None:  # a note shows in a traceback, and not in a command's message
                    error.__notes__ = ["To leave such images out, give the batches on_unreadable=print"]
                    raise error
                self._on_unreadable(error)
        batch = stacked.result()
        return [] if batch is None else [batch]

    def _input(self, path: Any, budget: PixelBudget) -> Tensor:
        if self._read_image is not read_image:
            return self._preprocess(self._read_image(path))
        with ExitStack() as stack:  # until preprocessing has shrunk the image
            return self._preprocess(read_image(path, reserve=lambda size: stack.enter_context(budget.reserve(size))))

    def _stack(self, jobs: dict[int, Future[Tensor]]) -> ImageBatch | None:
        if not (inputs := {row: job.result() for row, job in jobs.items() if job.exception() is None}):
            return None
        if len(shapes := {tuple(image.shape) for image in inputs.values()}) > 1:
            raise ValueError(f"preprocessing gave images of several shapes, {sorted(shapes)}: use a batch size of 1")
        labels = None if self._labels is None else [self._labels[row] for row in inputs]
        return ImageBatch(torch.stack(list(inputs.values())), labels, [self._paths[row] for row in inputs])
