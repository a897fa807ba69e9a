"""Real image sets into which strays, edited copies and wrong labels are planted.

The constants of `trajkern.auditing` were chosen on the `DEVELOPMENT` cases alone. `FRESH` was added after the last of
them was fixed.
"""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import image_sets
import numpy as np
import torch
from backbones import IMAGENET_MOMENTS, Backbone
from PIL import Image, ImageEnhance
from safetensors.torch import load_file

import trajkern

sys.path.append(str(Path(__file__).parents[1] / "tests/scorer"))
from resnet20 import ResNet20

STRAY_SHARE, FLIP_SHARE = 0.02, 0.05
_COPIES, _STRAYS_OF_A_SET = 40, 40


class Case(NamedTuple):
    """A case draws at most `rows` images from `inside`, and its strays from `outside`."""

    model: str
    inside: str
    outside: Sequence[str]
    rows: int


_SMALL = ("digits~32", "flowers17/train~32", "pacs/cartoon~32", "pacs/sketch~32", "synthetic~32")
_FAR = ("mnist_test", "fashion_mnist_test", "textures32_test")
DEVELOPMENT = (
    Case("resnet18", "cifar10_train", _SMALL, 4000),
    Case("resnet18", "cifar10_train", _SMALL, 400),
    Case("resnet18", "imagenette/test", ["pacs/sketch"], 140),
    Case("resnet20", "cifar10_train", _SMALL, 2000),
    Case("resnet18", "cifar100_train", _FAR, 4000),
    Case("resnet18", "flowers17/train", ["pacs/photo"], 380),
    Case("resnet20", "cifar10_test", _FAR, 900),
    Case("resnet20", "fashion_mnist_test", ["cifar100_test", "mnist_test"], 450),
    Case("resnet18", "pacs/photo", ["textures/"], 140),
    Case("resnet20", "cifar100_test", _FAR, 900),
    Case("resnet20", "grocery/train", ["textures32_test", "cifar100_test"], 900),
    Case("resnet20", "mnist_test", ["fashion_mnist_test", "textures32_test"], 450),
    Case("resnet20", "flowers17/train", ["cifar100_test", "mnist_test"], 380),
    Case("resnet20", "pacs/art_painting", ["fashion_mnist_test", "mnist_test"], 140),
)
REPORTED = (
    Case("resnet20", "digits", ["mnist_test", "fashion_mnist_test"], 900),
    Case("resnet20", "imagenette/train", ["pacs/sketch", "flowers17/test"], 380),
    Case("resnet20", "pacs/cartoon", ["textures32_test", "mnist_test"], 140),
    Case("resnet20", "textures32_test", ["cifar10_test", "fashion_mnist_test"], 450),
)
FRESH = (
    Case("resnet18", "textures/", ["pacs/sketch"], 140),
    Case("resnet18", "pacs/cartoon", ["textures/"], 140),
    Case("resnet18", "grocery/test", ["pacs/photo"], 450),
    Case("resnet20", "pacs/sketch", ["mnist_test", "cifar100_test"], 140),
)


class Planting(NamedTuple):
    """`source` numbers the original image of each row, and `truth` is its label before any was changed."""

    features: np.ndarray
    labels: np.ndarray
    truth: np.ndarray
    is_stray: np.ndarray
    source: np.ndarray


def _recompressed(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=90 if image.width < 64 else 50)
    return Image.open(file).convert("RGB")


EDITS: Sequence[Callable[[Image.Image], Image.Image]] = (
    lambda image: image,
    _recompressed,
    lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)).resize(image.size),
    lambda image: image.resize(image.size, box=(0.02 * image.width, 0.02 * image.height, *image.size)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.1),
)


class Features:
    """This class gives a model's features of image sets, and caches them."""

    def __init__(self, model: str, options: argparse.Namespace) -> None:
        self._name, self._options, self._backbone = model, options, Backbone(model, options)

    def inside(self, name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
        if self._name == "resnet20":
            return self._cached(name, "all", lambda images: images[: rows * 5 // 4])
        acts = self._backbone[name]
        return acts.features.numpy(), acts.labels.numpy()

    def copies(self, name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features of edited copies of some of the first `count` images, and the rows of the originals."""
        rows = np.random.default_rng(0).permutation(count)[:_COPIES]

        def edited(images: Sequence[Image.Image]) -> list[Image.Image]:
            return [EDITS[number % len(EDITS)](images[row].convert("RGB")) for number, row in enumerate(rows)]

        return self._cached(name, "copies", edited)[0], rows

    def strays(self, name: str) -> np.ndarray:
        if self._name == "resnet18" and "~" in name:  # other benchmarks have cached all of these
            return self._backbone[name].features.numpy()
        return self._cached(name, "strays", lambda images: images[:: len(images) // _STRAYS_OF_A_SET])[0]

    @cached_property
    def _model(self) -> torch.nn.Module:
        if self._name != "resnet20":
            return self._backbone.model
        model = ResNet20()
        model.load_state_dict(load_file(self._options.data / "cifar10_resnet20.safetensors"))
        return model

    def _cached(self, name: str, part: str, choose: Callable) -> tuple[np.ndarray, np.ndarray]:
        path = self._options.cache / f"{self._name}-planting-{name.replace('/', '_')}-{part}.safetensors"
        if not path.exists():
            images, labels = image_sets.read_set(self._options.data, name)
            side = 32 if self._name == "resnet20" else image_sets.SIDE
            pixels = torch.from_numpy(np.stack([each.convert("RGB").resize((side, side)) for each in choose(images)]))
            inputs = (pixels.permute(0, 3, 1, 2) / 255 - IMAGENET_MOMENTS[0]) / IMAGENET_MOMENTS[1]
            features = trajkern.extract(self._model, inputs.split(16), layers=[], progress=path.stem).features
            trajkern.storage.write_tensors(path, {"features": features, "labels": torch.from_numpy(labels)})
        tensors = load_file(path)
        return tensors["features"].numpy(), tensors["labels"].numpy()[: len(tensors["features"])]


def plant(case: Case, options: argparse.Namespace, seed: int) -> Planting:
    """Even seeds take their strays from all the outside sets, and odd ones from one, so that they are alike."""
    random, model = np.random.default_rng(seed), Features(case.model, options)
    features, labels = model.inside(case.inside, case.rows)
    copies, originals = model.copies(case.inside, len(features))
    copied = random.permutation(_COPIES)[: min(30, case.rows // 10)]
    others = random.permutation(np.setdiff1d(np.arange(len(features)), originals[copied]))[: case.rows - len(copied)]
    rows = np.concatenate([originals[copied], others])
    outside = [case.outside[seed // 2 % len(case.outside)]] if seed % 2 else case.outside
    pool = np.unique(np.concatenate([model.strays(name) for name in outside]), axis=0)
    strays = random.permutation(pool)[: min(30, max(5, round(STRAY_SHARE * len(rows))))]

    classes = labels.max() + 1
    truth = np.concatenate([labels[rows], labels[originals[copied]], random.integers(classes, size=len(strays))])
    given, flipped = truth.copy(), random.permutation(len(rows))[: round(FLIP_SHARE * len(rows))]
    given[flipped] = (truth[flipped] + random.integers(1, classes, len(flipped))) % classes
    source = np.concatenate([rows, originals[copied], -1 - np.arange(len(strays))])
    fields = np.concatenate([features[rows], copies[copied], strays]), given, truth, source < 0, source
    order = random.permutation(len(source))
    return Planting(*(field[order] for field in fields))
