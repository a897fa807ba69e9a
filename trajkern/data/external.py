"""Opens other projects' data: OpenOOD's image lists, and the data sets of torchvision and Hugging Face."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from trajkern.core.errors import hint
from trajkern.core.optional import import_optional
from trajkern.data.files import check_listed, read_lines
from trajkern.data.images import check_size, decoding, read_image, to_rgb
from trajkern.data.sets import ImageSet


def open_imglist(path: Path, root: Path) -> ImageSet:
    """Opens a list whose lines are `relative/path label`, with the paths under `root`."""
    paths, labels = [], []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        # OpenOOD allows a dict in place of the label, and gives it the label 0.
        name, *label = [line.partition(" {")[0], "0"] if line.rstrip().endswith("}") else line.strip().rsplit(None, 1)
        if not label or not label[0].removeprefix("-").isdecimal():
            raise ValueError(f"line {number} of {path} is not a path and an integer label: {line!r}")
        paths.append(root / name.replace("\\", "/"))
        labels.append(int(label[0]))
    if not paths:
        raise ValueError(f"{path} lists no images")
    check_listed(paths, path)
    return ImageSet(paths, read_image, labels)


def open_torchvision(name: str, root: Path, options: Mapping[str, Any]) -> ImageSet:
    datasets = import_optional("torchvision.datasets", "torchvision")
    if name not in datasets.__all__:
        raise ValueError(f"torchvision has no data set {name!r}; {hint(name, datasets.__all__)}")
    return from_dataset(getattr(datasets, name)(root=str(root), **options))


def from_dataset(dataset: Any) -> ImageSet:
    """Wraps a sequence of (PIL image, label), which is what torchvision's data sets are without a transform."""
    if not len(dataset) or not isinstance(dataset[0], tuple | list) or not isinstance(dataset[0][0], Image.Image):
        raise ValueError("a data set must hold (PIL image, label) pairs, with no transform: each model brings its own")
    transform = getattr(dataset, "target_transform", None)
    if isinstance(samples := getattr(dataset, "samples", None), list) and isinstance(samples[0][0], str):
        labels = [label if transform is None else transform(label) for _, label in samples]
        return ImageSet([Path(path) for path, _ in samples], read_image, _plain(labels))
    known = hasattr(dataset, "targets") and transform is None  # saves decoding them all
    labels = dataset.targets if known else [dataset[row][1] for row in range(len(dataset))]
    return ImageSet(range(len(dataset)), lambda row: to_rgb(dataset[row][0]), _plain(labels))


def _plain(labels: Iterable[Any]) -> list[Any]:
    return [label.item() if hasattr(label, "item") else label for label in labels]


def open_huggingface(
    name: str, split: str, image: str | None, label: str | None, options: Mapping[str, Any]
) -> ImageSet:
    """Opens a split of a Hugging Face data set, in which `image` and `label` name columns.

    By default they are the first column of images, and the column `label` or else the first one of classes.
    """
    datasets = import_optional("datasets")
    table = datasets.load_dataset(name, split=split, **options)

    def first(kind: type) -> str | None:
        return next((column for column, feature in table.features.items() if isinstance(feature, kind)), None)

    image = image or first(datasets.Image) or "image"
    label = label or ("label" if "label" in table.features else first(datasets.ClassLabel))
    if missing := [column for column in (image, label) if column and column not in table.features]:
        raise ValueError(f"{name} has no column {missing[0]!r}: it has {', '.join(table.features)}")

    def read(row: int) -> Image.Image:
        with decoding(f"row {row} of {name}, {split}"):
            picture = table[row][image]
            check_size(*picture.size)
            return to_rgb(picture)

    return ImageSet(range(len(table)), read, list(table[label]) if label else None)
