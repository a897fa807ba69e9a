"""Opens sets of labelled images, whether they are files or the rows of an array."""

import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image
from torch import Tensor

from trajkern.data.batches import ImageBatches
from trajkern.data.files import find_images
from trajkern.data.images import UnreadableImageError, check_size, read_image
from trajkern.data.scale import ImageScale

_SEVERITIES = 5


@dataclass(frozen=True)
class ImageSet:
    """Describes a set of images, which are decoded only when they are read.

    Attributes:
        keys: What `read` takes for each image: a path, or a row's number.
        read: The function that turns a key into an RGB image.
        labels: The label of each image, or None.
        recipe: For generated images, a text that decides the pixels together with a key.
        scale: The scale that `batches` applies to the images' levels, or None to leave that to the preprocessing.
    """

    keys: Sequence[Any]
    read: Callable[[Any], Image.Image]
    labels: list[Any] | None
    recipe: str = ""
    scale: ImageScale | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> NoReturn:
        raise TypeError("an ImageSet's images are not preprocessed yet: pass its .batches(preprocess)")

    def take(self, rows: Sequence[int]) -> "ImageSet":
        """Selects some of the images.

        Args:
            rows: Their positions in this set.

        Returns:
            A set of those images and their labels, in that order.
        """
        labels = None if self.labels is None else [self.labels[row] for row in rows]
        return replace(self, keys=[self.keys[row] for row in rows], labels=labels)

    def read_or_none(self, key: Any) -> Image.Image | None:
        """Reads one image, if it can be read.

        Args:
            key: One of `keys`.

        Returns:
            The RGB image, or None if it is unreadable.
        """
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
        """Prepares the images for `extract` or `Scorer.fit`.

        Args:
            preprocess: The function that turns an RGB image into a tensor.
            batch_size: The most images in a batch.
            on_unreadable: A function that receives the error of each unreadable image, which is then left out. Without
                it, the error is raised.

        Returns:
            The batches, which can be iterated many times.

        Raises:
            ValueError: The batch size is below 1.
        """
        preprocess = preprocess if self.scale is None else self.scale.applied_to(preprocess)
        return ImageBatches(self.keys, preprocess, self.labels, batch_size, on_unreadable, read=self.read)


def open_images(source: str | os.PathLike[str], *, allow_loose: bool = False) -> ImageSet:
    """Opens a set of images and their labels.

    Args:
        source: Anything that `find_images` takes, or an `.npz` with the array `images` (uint8, N×H×W×3 or N×H×W) and
            perhaps `labels`.
        allow_loose: Whether images may lie beside the class folders. They then get the label "".

    Returns:
        The set. The labels of files are the names of their class folders.

    Raises:
        FileNotFoundError: The source, or a file that it lists, does not exist.
        ValueError: The source is damaged or holds no usable images, or only some images are in class folders.

    Examples:
        >>> np.savez("digits.npz", images=np.zeros((3, 8, 8), np.uint8), labels=[7, 7, 1])
        >>> images = open_images("digits.npz")
        >>> len(images), images.take([2, 0]).labels
        (3, [1, 7])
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
    """Opens the corrupted test sets of CIFAR-10-C or CIFAR-100-C.

    Args:
        source: The published folder, or one `.npy` file in it.

    Returns:
        A set for each corruption and severity, under names such as "fog 1" to "fog 5".

    Raises:
        FileNotFoundError: The file, or the `labels.npy` beside it, does not exist.
        ValueError: There are no images, or a file does not hold five severities of equal size that match the labels.
    """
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
    """Wraps uint8 images and their labels as a set. Errors say that they came from `origin`."""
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
