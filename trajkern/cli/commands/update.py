"""Teach a fitted scorer more images or vectors, and new classes, without the earlier ones."""

import argparse
from pathlib import Path

from trajkern.cli.console import Status, print_classes
from trajkern.cli.images import TrainingImages
from trajkern.cli.options import add_saved_model_options, add_scorer_run_options
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import open_for_images, open_for_vectors, promise_of
from trajkern.cli.vectors import VectorFile, add_vector_options, fitted_columns, takes_vectors
from trajkern.core.activations import Labels
from trajkern.io.storage import read_metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    parser.add_argument("data", type=Path, metavar="DATA", help="the new images or vectors, as for `fit`")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write the result (default: over FILE)")
    parser.add_argument(
        "--val", type=Path, metavar="DATA", help="more like DATA, to calibrate on (default: part of DATA)"
    )
    add_saved_model_options(parser)
    add_scorer_run_options(parser)
    add_vector_options(parser, labels=True)


def run(options: argparse.Namespace) -> Status:
    out, metadata = options.out or options.scorer, read_metadata(options.scorer)
    inputs, images = [options.data, options.val], None
    if takes_vectors(options):
        check_output(out, [*inputs, options.labels, options.val_labels])
        scorer = open_for_vectors(options)
        train = VectorFile.of(options, fitted_columns(scorer, metadata))
        val = train.val_of(options)
        before = scorer.classes
        _check_has_classes(options, before, train.has_labels, "pass --labels or --label-column")
        scorer.partial_fit(train, val)
        count = f"{train.rows + (val.rows if val else 0)} vectors"
    else:
        images = TrainingImages(options)
        check_output(out, [*inputs, options.model and Path(options.model), *images.paths])
        scorer, loaded = open_for_images(options)
        before = scorer.classes
        _check_has_classes(options, before, images.classes is not None, "put each class's images in a subfolder of it")
        scorer.partial_fit(*images.batches(loaded.preprocess, () if before is None else before.tolist()))
        count = f"{len(images.paths) - images.skipped.count} images"
    scorer.save(out, metadata)

    if before is not None and scorer.classes is not None:
        known = set(before.tolist())
        if new := [label for label in scorer.classes.tolist() if label not in known]:
            print_classes("New classes", new)
    print(
        f"Updated {scorer.detector.name} with {count}. Now {scorer.calibration_size} samples calibrate "
        f"{promise_of(scorer)}. Wrote {out}"
    )
    return images.skipped.finish() if images else Status.OK


def _check_has_classes(options: argparse.Namespace, known: Labels | None, has_classes: bool, advice: str) -> None:
    if known is not None and not has_classes:
        raise ValueError(f"{options.scorer} was fitted with classes, but {options.data} has none: {advice}")
