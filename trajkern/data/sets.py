"""Labelled images, whether they are files or rows of an array."""

import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from trajkern.data.batches import ImageBatches
from trajkern.data.files import find_images
from trajkern.data.images import UnreadableImageError, check_size, read_image

_SEVERITIES = 5


@dataclass(frozen=True)
class ImageSet:
    keys: Sequence[Any]
    """What `read` takes for each image: a path, or a row's number."""
    read: Callable[[Any], Image.Image]
    labels: list[Any] | None
    recipe: str = ""
    """For generated images: with a key, it decides the pixels."""

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Sequence[int]) -> "ImageSet":
        labels = None if self.labels is None else [self.labels[row] for row in rows]
        return replace(self, keys=[self.keys[row] for row in rows], labels=labels)

    def read_or_none(self, key: Any) -> Image.Image | None:
        try:
            return self.read(key)
        except UnreadableImageError:
            return None

    def batches(
        self,
        preprocess: Callable[[Image.Image], Tensor],
        batch_size: int = 32,
        on_unreadable: Callable[[UnreadableImageError], None] | None = None,
    ) -> ImageBatches:
        return ImageBatches(self.keys, preprocess, self.labels, batch_size, on_unreadable, read=self.read)


def open_images(source: str | os.PathLike[str], *, allow_loose: bool = False) -> ImageSet:
    """What `find_images` takes, or an `.npz` with `images` (uint8, N×H×W×3 or N×H×W) and perhaps `labels`.

    With `allow_loose`, images beside the class folders get the label "".
    """
    source = Path(source)
    if source.suffix.lower() != ".npz":
        files = find_images(source)
        return ImageSet(files.paths, read_image, files.folders if allow_loose else files.classes())
    try:
        with np.load(source) as file:
            arrays = {name: file[name] for name in ("images", "labels") if name in file}
            names = ", ".join(file.files) or "nothing"
    except MemoryError as error:
        raise ValueError(f"{source} is damaged, or too large for this machine's memory: {error}") from error
    except (ValueError, TypeError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{source} is damaged, or is not an .npz of plain arrays") from error
    if "images" not in arrays:
        raise ValueError(f"{source} has no array called images: it has {names}")
    return from_arrays(arrays["images"], arrays.get("labels"), source)


def open_cifar_c(source: str | os.PathLike[str]) -> dict[str, ImageSet]:
    """The sets of the published CIFAR-10-C or CIFAR-100-C folder, or of one file in it, as "fog 1" to "fog 5"."""
    source = Path(source)
    folder = source if source.is_dir() else source.parent
    files = sorted(set(folder.glob("*.npy")) - {folder / "labels.npy"}) if source.is_dir() else [source]
    if not files:
        raise ValueError(f"{source} has labels.npy, but no .npy of images")
    labels, sets = np.load(folder / "labels.npy"), {}
    for file in files:
        whole = from_arrays(np.load(file, mmap_mode="r"), labels, file)
        size, left_over = divmod(len(whole), _SEVERITIES)
        if left_over:
            raise ValueError(f"{file} has {len(whole)} images, which is not {_SEVERITIES} severities of equal size")
        for severity in range(_SEVERITIES):
            sets[f"{file.stem} {severity + 1}"] = whole.take(range(severity * size, (severity + 1) * size))
    return sets


def from_arrays(images: np.ndarray, labels: np.ndarray | None, origin: object) -> ImageSet:
    if images.dtype != np.uint8 or not images.size or images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
        raise ValueError(
            f"the images of {origin} must be uint8, of shape N×H×W×3 or N×H×W, not {images.dtype} {images.shape}"
        )
    try:
        check_size(images.shape[2], images.shape[1])
    except ValueError as error:
        raise ValueError(f"cannot use an image of {origin}: {error}") from None
    if labels is not None and labels.shape not in (images.shape[:1], (len(images), 1)):
        raise ValueError(f"{origin} has {len(images)} images, but labels of shape {labels.shape}")
    pixels = images[..., 0] if images.shape[3:] == (1,) else images
    return ImageSet(
        range(len(images)),
        lambda row: Image.fromarray(pixels[row]).convert("RGB"),
        None if labels is None else labels.ravel().tolist(),
    )
