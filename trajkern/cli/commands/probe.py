"""Fit a classifier on the whole path, and measure it against one on the final state."""

import argparse
import json
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

from trajkern.cli.console import SkippedImages, Status
from trajkern.cli.images import chosen_scale
from trajkern.cli.options import add_labelled_data_argument, add_model_options, add_run_options, model_of
from trajkern.cli.outputs import check_output
from trajkern.core.activations import Activations
from trajkern.core.checks import check_seed
from trajkern.core.labels import sorted_labels
from trajkern.core.sampling import split_by_label
from trajkern.data import ImageScale, ImageSet, find_images, open_cifar_c, open_images
from trajkern.data.files import check_disjoint, match_spelling
from trajkern.io.tables import write_csv
from trajkern.models import extract
from trajkern.probes import Comparison, compare
from trajkern.probes.training import sources_of

_TEST_SHARE = 0.2
_FIRST_IMAGES = 8
"""This many images are run first, so that a model without updates is refused before the long work."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_labelled_data_argument(parser)
    add_model_options(parser)
    parser.add_argument(
        "--test",
        type=Path,
        nargs="+",
        action="extend",
        metavar="DATA",
        help="sets to measure on, also the folder of CIFAR-100-C or an .npy in it (default: a fifth of DATA)",
    )
    parser.add_argument("--val", type=Path, metavar="DATA", help="the fusion split (default: part of DATA)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N", help="(default: 0 1 2)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="save the first seed's classifier")
    parser.add_argument("--table", type=Path, metavar="CSV", help="write each test set's, method's and seed's accuracy")
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    seeds = list(dict.fromkeys(options.seeds))
    for seed in seeds:
        check_seed(seed)
    train, val, tests = _sets(options)
    for output in filter(None, (options.out, options.table)):
        check_output(output, [options.data, options.val, Path(options.model), *(options.test or ())])
    scale, loaded, skipped = chosen_scale(options, train), model_of(options), SkippedImages()
    preprocess = scale.applied_to(loaded.preprocess)
    model = loaded.model.to(options.device)

    def activations(images: ImageSet, name: str) -> Activations:
        batches = images.batches(preprocess, options.batch_size, skipped)
        return extract(model, batches, options.layers, f"Running the model on {name}").replace(logits=None)

    sources_of("updates", activations(train.take(range(min(len(train), _FIRST_IMAGES))), "a sample"))
    skipped.count = 0
    result = compare(
        activations(train, "train").to(options.device),
        {name: activations(images, name) for name, images in tests.items()},
        None if val is None else activations(val, "val"),
        seeds=seeds,
    )
    print(f"{result}\n\nAccuracy in percent, and gains with 95% intervals. Seeds: {', '.join(map(str, seeds))}.")
    _write(result, seeds, options, scale)
    return skipped.finish()


def _sets(options: argparse.Namespace) -> tuple[ImageSet, ImageSet | None, dict[str, ImageSet]]:
    train = open_images(options.data)
    if train.labels is None or len(classes := sorted_labels(train.labels)) < 2:
        raise ValueError(
            f"probes need two classes or more, but {options.data} does not have them: make a subfolder for each class"
        )
    val = None if options.val is None else _matched(open_images(options.val), options.val, classes)
    tests: dict[str, ImageSet] = {}
    for path in options.test or ():
        opened = open_cifar_c(path) if _is_cifar_c(path) else {str(path): open_images(path)}
        prefix = f"{path}: " if opened.keys() & tests.keys() else ""
        tests |= {prefix + name: _matched(images, path, classes) for name, images in opened.items()}
    test_pairs = product(["--test"], options.test or (), (options.data, options.val))
    for flag, path, other in [("--val", options.val, options.data), *test_pairs]:
        if path and other:
            check_disjoint(_files(other), _files(path), f"{flag} {path} must be apart from {other}")
    if tests:
        return train, val, tests
    kept, held = split_by_label(train.labels, round(_TEST_SHARE * len(train)), 0)
    if not held:
        raise ValueError(f"{options.data} has too few images to hold some out: pass --test")
    return train.take(kept), val, {"held out": train.take(held)}


def _is_cifar_c(source: Path) -> bool:
    return source.suffix == ".npy" or (source / "labels.npy").is_file()


def _files(source: Path) -> list[Path]:
    holds_arrays = source.suffix.lower() == ".npz" or _is_cifar_c(source)
    return [source] if holds_arrays else find_images(source).paths


def _matched(images: ImageSet, path: Path, classes: list[object]) -> ImageSet:
    """Returns the images with their labels translated to the training `classes`.

    A number stands for the class folder of that number, or else for the names in sorted order, as in CIFAR.
    """
    if images.labels is None:
        raise ValueError(f"{path} has no labels: give it a subfolder per class")
    names: dict[object, object] = dict(enumerate(classes)) if isinstance(classes[0], str) else {}
    if all(str(name).isdecimal() for name in classes):
        by_number = {int(str(name)): name for name in classes}
        names = {label: by_number.get(int(label), label) for label in set(images.labels) if str(label).isdecimal()}
    labels = [names.get(label, label) for label in match_spelling(images.labels, classes)]
    if unknown := sorted_labels(set(labels) - set(classes)):
        raise ValueError(f"{path} has the class {unknown[0]!r}, which the training images lack")
    return replace(images, labels=labels)


def _write(result: Comparison, seeds: list[int], options: argparse.Namespace, scale: ImageScale) -> None:
    if options.out:
        result.classifiers[0].save(options.out, {"image_scale": json.dumps(asdict(scale))})
        print(f"Wrote {options.out}")
    if options.table:
        rows = [
            (test, method, seed, 100 * accuracy)
            for test, methods in result.accuracies.items()
            for method, accuracies in methods.items()
            for seed, accuracy in zip(seeds, accuracies, strict=True)
        ]
        write_csv(options.table, ("test", "method", "seed", "accuracy"), rows)
        print(f"Wrote {options.table}")
