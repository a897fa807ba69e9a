"""Finds the images of the commands that learn from them."""

import argparse
from collections.abc import Iterable
from typing import Any

from trajkern.cli.console import SkippedImages
from trajkern.data import ImageBatches, find_images
from trajkern.data.files import check_disjoint, match_spelling
from trajkern.data.preprocessing import Preprocess


class TrainingImages:
    """This lists the images of DATA and `--val`, before any model is loaded."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._train, self._batch_size = find_images(options.data), options.batch_size
        self._val = val = None if options.val is None else find_images(options.val)
        self.classes = self._train.classes()
        if val is not None:
            # Calibrating on fitted images would raise the false-alarm rate far above the one asked for.
            check_disjoint(self._train.paths, val.paths, "--val must be apart from DATA")
        self._val_classes = val.classes() if val and self.classes else None
        self.paths = self._train.paths + (val.paths if val else [])
        self.skipped = SkippedImages()

    def batches(self, preprocess: Preprocess, known: Iterable[Any] = ()) -> tuple[ImageBatches, ImageBatches | None]:
        """Returns train and val. A class that is `known` keeps its spelling."""
        spellings = [*known, *(self.classes or ())]

        def of(paths: list[Any], classes: list[str] | None) -> ImageBatches:
            labels = classes and match_spelling(classes, spellings)
            return ImageBatches(paths, preprocess, labels, self._batch_size, self.skipped)

        val = None if self._val is None else of(self._val.paths, self._val_classes)
        return of(self._train.paths, self.classes), val
