"""The splits on which `default` is developed. None reads a test set or an OOD set of the small CIFAR suite."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from backbones import Backbone

from trajkern import Activations
from trajkern.core.sampling import stratified_split

_SMALL_FAR = ("synthetic~32", "digits~32", "flowers17/train~32", "pacs/sketch~32", "pacs/cartoon~32")
_SMALL_FAR += ("imagenette/train~patch", "pacs/cartoon~negative")
_MOST_NEAR_ROWS = 600


class Case(NamedTuple):
    name: str
    train: Activations
    test: Activations
    near: Activations
    far: dict[str, Activations]


def cases(backbone: Backbone, seed: int) -> Iterator[Case]:
    """Some classes of a set are ID, and the others are near OOD."""

    def joined(*names: str) -> Activations:
        return Activations.concatenate(backbone[name] for name in names)

    def case(name: str, rows: Activations, classes: int, train_rows: int, far: tuple[str, ...]) -> Case:
        random = np.random.default_rng([seed, classes])
        chosen = torch.isin(rows.labels, torch.from_numpy(random.permutation(int(rows.labels.max()) + 1)[:classes]))
        inside, outside = rows[chosen], rows[~chosen]
        test, train = stratified_split(inside, train_rows, seed)
        near = outside[random.permutation(len(outside))[:_MOST_NEAR_ROWS]]
        return Case(name, inside[train], inside[test], near, {each: backbone[each] for each in far})

    cifar10 = backbone["cifar10_train"]
    yield case("CIFAR-10, 6 classes of 400", cifar10, 6, 2400, _SMALL_FAR)
    yield case("CIFAR-100, 75 classes of 42", backbone["cifar100_train"], 75, 3150, _SMALL_FAR)
    flowers, imagenette = joined("flowers17/train", "flowers17/test"), joined("imagenette/train", "imagenette/test")
    yield case("Flowers-17, 10 classes of 20", flowers, 10, 200, ("synthetic", "imagenette/test", "pacs/art_painting"))
    yield case("Imagenette, 6 classes of 35", imagenette, 6, 210, ("synthetic", "flowers17/test", "pacs/cartoon"))
    drawn = joined("pacs/art_painting", "pacs/cartoon", "pacs/sketch")
    yield case("PACS drawings, 4 classes of 45", drawn, 4, 180, ("synthetic", "flowers17/test", "imagenette/test"))
    yield case("CIFAR-10, 1 class of 200", cifar10, 1, 200, _SMALL_FAR)
    unlabelled = case("CIFAR-10, 5 classes of 300, no labels", cifar10, 5, 1500, _SMALL_FAR)
    yield unlabelled._replace(train=unlabelled.train.replace(labels=None))
