"""The images behind the accuracy tables, by name.

DATA holds
- cifar10_train.npz, cifar10_test.npz, cifar100_train.npz, cifar100_test.npz, mnist_test.npz, fashion_mnist_test.npz and
  textures32_test.npz, each with `images` (uint8, N×H×W×3 or N×H×W) and `labels`;
- flowers17.zip, imagenette.zip and pacs.zip, each with NAME/SPLIT_OR_DOMAIN/CLASS/*.jpg.

A name is an .npz's stem, a folder such as pacs/photo, `synthetic` or `digits`. After it, ~32 shrinks the images to
CIFAR's size, ~patch a corner of them and ~negative their grey negatives;
~CORRUPTION~SEVERITY corrupts a fixed sample of them.
"""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import numpy as np
from PIL import Image, ImageOps

from trajkern.data.synthetic import UNIT_TESTS, unit_test_image

SIDE = 224
CORRUPTED_PER_CLASS = 3
_SHRUNK_IMAGES = 200
_IMAGES_PER_UNIT_TEST = 10
_SHRINKINGS = {
    "32": lambda image: image,
    "patch": lambda image: image.crop((16, 128, 96, 208)),
    "negative": lambda image: ImageOps.invert(image.convert("L")),
}

Labelled = tuple[Sequence[Image.Image], np.ndarray]


def enlarged(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def read_set(data: Path, name: str) -> Labelled:
    source, *change = name.split("~")
    images, labels = _read(data, source)
    if change and change[0] in _SHRINKINGS:
        rows = np.random.default_rng(0).permutation(len(images))[:_SHRUNK_IMAGES]
        return [_SHRINKINGS[change[0]](images[row]).resize((32, 32), Image.Resampling.BICUBIC) for row in rows], labels[
            rows
        ]
    return _corrupted(images, labels, change[0], int(change[1])) if change else (images, labels)


def _read(data: Path, name: str) -> Labelled:
    if name == "synthetic":
        sources = _read(data, "imagenette/train")[0]
        labels = np.repeat(np.arange(len(UNIT_TESTS)), _IMAGES_PER_UNIT_TEST)
        return [unit_test_image(UNIT_TESTS[test], index, sources) for index, test in enumerate(labels)], labels
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images], digits.target
    if "/" in name:
        with ZipFile(data / f"{name.split('/')[0]}.zip") as archive:
            files = sorted(file for file in archive.namelist() if file.startswith(name) and file.endswith(".jpg"))
            labels = np.unique([PurePosixPath(file).parent.name for file in files], return_inverse=True)[1]
            return [Image.open(archive.open(file)).convert("RGB") for file in files], labels
    with np.load(data / f"{name}.npz") as arrays:
        return [Image.fromarray(image) for image in arrays["images"]], arrays["labels"]


def _corrupted(images: Sequence[Image.Image], labels: np.ndarray, corruption: str, severity: int) -> Labelled:
    """After enlarging, because the library's severities are set for 224 pixels."""
    from imagecorruptions import corrupt

    rows = np.concatenate([np.flatnonzero(labels == label)[:CORRUPTED_PER_CLASS] for label in np.unique(labels)])
    np.random.seed(0)  # the library draws from NumPy's global generator
    return [Image.fromarray(corrupt(enlarged(images[row]), severity, corruption)) for row in rows], labels[rows]
