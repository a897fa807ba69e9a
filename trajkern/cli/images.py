"""Finds the images of the commands that make or use a scorer, and feeds them to the model at its best rate."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from trajkern.cli.console import SkippedImages
from trajkern.cli.options import batch_size_of
from trajkern.data import ImageBatches, ImageScale, ImageSet, choose_scale, find_images
from trajkern.data.files import check_disjoint, match_spelling
from trajkern.data.preprocessing import Preprocess, sample_images
from trajkern.data.scale import EIGHT_BITS, unscaled
from trajkern.models import LoadedModel
from trajkern.models.memory_format import prefer_channels_last


def image_batches(
    options: argparse.Namespace,
    paths: Sequence[Path],
    preprocess: Preprocess,
    skipped: SkippedImages,
    labels: Sequence[Any] | None = None,
) -> ImageBatches:
    return ImageBatches(paths, preprocess, labels, batch_size_of(options), skipped, prefetch=True)


def chosen_scale(options: argparse.Namespace, images: Sequence[Path] | ImageSet) -> ImageScale:
    """Returns the scale of `--image-scale`, or else chooses one. It says the scale, unless that is plain 8 bits."""
    levels = getattr(options, "image_scale", None)  # a program that makes its own namespace may leave it out
    if (scale := choose_scale(images, levels)) != EIGHT_BITS:
        print(f"Image scale: {scale}" + (levels is None) * ". To set another, pass --image-scale BLACK WHITE")
    return scale


def choose_memory_format(loaded: LoadedModel, precision: str | None) -> None:
    """Makes the model channels-last where that is faster. It must be on its device."""
    image = unscaled(loaded.preprocess)(sample_images()[0])
    prefer_channels_last(loaded.model, torch.stack([image, image]), precision)


class TrainingImages:
    """This lists the images of DATA and `--val`, before any model is loaded."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._train, self._options = find_images(options.data), options
        self._val = val = None if options.val is None else find_images(options.val)
        self.classes = self._train.classes()
        if val is not None:
            # Calibrating on fitted images would raise the false-alarm rate far above the one asked for.
            check_disjoint(self._train.paths, val.paths, "--val must be apart from DATA")
        self._val_classes = val.classes() if val and self.classes else None
        self.train_paths = self._train.paths
        self.paths = self._train.paths + (val.paths if val else [])
        self.skipped = SkippedImages()

    def batches(self, preprocess: Preprocess, known: Iterable[Any] = ()) -> tuple[ImageBatches, ImageBatches | None]:
        """Returns train and val. A class that is `known` keeps its spelling."""
        spellings = [*known, *(self.classes or ())]

        def of(paths: list[Any], classes: list[str] | None) -> ImageBatches:
            labels = classes and match_spelling(classes, spellings)
            return image_batches(self._options, paths, preprocess, self.skipped, labels)

        val = None if self._val is None else of(self._val.paths, self._val_classes)
        return of(self._train.paths, self.classes), val
