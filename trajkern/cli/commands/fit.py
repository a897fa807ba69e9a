"""Fit and calibrate a scorer on images that are in distribution."""

import argparse
import textwrap
from pathlib import Path

from trajkern.cli.console import SkippedImages, Status
from trajkern.cli.options import add_model_options, add_run_options, model_of, setting
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import save_scorer
from trajkern.data import ImageBatches, find_images
from trajkern.data.files import check_disjoint, match_spelling
from trajkern.detectors import create_detector, list_detectors
from trajkern.scorer import Scorer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder with a subfolder per class, or a .txt list")
    add_model_options(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the scorer, as a safetensors file")
    parser.add_argument(
        "--val",
        type=Path,
        metavar="DATA",
        help="images to calibrate on, which the model was not trained on (default: part of DATA)",
    )
    parser.add_argument(
        "--false-alarm-rate",
        type=float,
        default=0.05,
        metavar="RATE",
        help="the share of in-distribution images that may be flagged (default: %(default)s)",
    )
    parser.add_argument(
        "--detector", default="default", metavar="NAME", help=f"{', '.join(list_detectors())}, or NAME+trajectory"
    )
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        dest="settings",
        metavar="NAME=VALUE",
        help="a setting of the detector, such as k=20; can be repeated",
    )
    heads = parser.add_mutually_exclusive_group()
    heads.add_argument(
        "--fit-head",
        action=argparse.BooleanOptionalAction,
        help="fit a linear head (default: only if the model's own does not predict the classes)",
    )
    heads.add_argument(
        "--path-head", action="store_const", const="path", dest="fit_head", help="fit path probes as the head"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    detector = create_detector(options.detector, **dict(options.settings))
    train = find_images(options.data)
    val = None if options.val is None else find_images(options.val)
    classes = train.classes()
    if classes is None and "labels" in detector.inputs:
        raise ValueError(
            f"the {options.detector} detector needs classes, but {options.data} has no subfolders of images: "
            "make one per class, or use the default detector"
        )
    if val is not None:
        # Calibrating on fitted images would raise the false-alarm rate far above the one asked for.
        check_disjoint(train.paths, val.paths, "--val must be apart from DATA")
    val_classes = match_spelling(val.folders, classes) if val and classes and val.classes() else None
    paths = train.paths + (val.paths if val else [])
    check_output(options.out, [options.data, options.val, Path(options.model), *paths])

    loaded = model_of(options)
    scorer = Scorer(
        loaded.model.to(options.device),
        detector,
        options.false_alarm_rate,
        layers=options.layers,
        fit_head=options.fit_head,
        seed=options.seed,
    )
    skipped = SkippedImages()
    scorer.fit(
        ImageBatches(train.paths, loaded.preprocess, classes, options.batch_size, skipped),
        None if val is None else ImageBatches(val.paths, loaded.preprocess, val_classes, options.batch_size, skipped),
    )
    save_scorer(scorer, loaded, options.out)

    if classes is not None:
        names = sorted(set(classes))
        print(textwrap.shorten(f"Classes ({len(names)}): {', '.join(names)}", 100, placeholder=" ..."))
    print(
        f"Fitted {options.detector} on {len(paths) - skipped.count} images, of which {scorer.calibration_size} "
        f"calibrate a false-alarm rate of {100 * scorer.false_alarm_rate:g}%. Wrote {options.out}"
    )
    return skipped.finish()
