"""Fit and calibrate a scorer on images or vectors that are in distribution."""

import argparse
from dataclasses import replace
from pathlib import Path

from torch import nn

from trajkern.cli.columns import Columns
from trajkern.cli.console import Status, print_classes
from trajkern.cli.heat_maps import warn_of_defective_images
from trajkern.cli.images import TrainingImages, choose_memory_format, chosen_scale
from trajkern.cli.options import (
    add_confidence_option,
    add_model_options,
    add_scorer_run_options,
    fraction,
    model_of,
    positive,
    precision_of,
    setting,
)
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import promise_of, save_scorer
from trajkern.cli.vectors import VectorFile, add_vector_options, takes_vectors
from trajkern.data import uncropped
from trajkern.detectors import Detector, create_detector, list_detectors
from trajkern.scorer import Scorer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data = "a folder with a subfolder per class, a .txt list of images, or vectors in an .npy, .npz or Parquet file"
    parser.add_argument("data", type=Path, metavar="DATA", help=data)
    add_model_options(parser, required=False)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the scorer, as a safetensors file")
    parser.add_argument(
        "--val",
        type=Path,
        metavar="DATA",
        help="data to calibrate on, which the model was not trained on (default: part of DATA)",
    )
    parser.add_argument(
        "--false-alarm-rate",
        type=fraction,
        default=0.05,
        metavar="RATE",
        help="the share of in-distribution inputs that may be flagged (default: %(default)s)",
    )
    add_confidence_option(parser, "it holds on average over fits")
    parser.add_argument("--per-class", action="store_true", help="make the rate hold for each predicted class")
    detectors = f"{', '.join(list_detectors(conditional=True))}, or NAME+trajectory; or patches, for heat maps"
    parser.add_argument("--detector", default="default", metavar="NAME", help=detectors)
    parser.add_argument(
        "--image-size",
        type=positive,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="what patches stretches each image to (default: the model's own size)",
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
    add_scorer_run_options(parser, fits=True)
    add_vector_options(parser, labels=True)
    parser.set_defaults(usage_error=parser.error)


def run(options: argparse.Namespace) -> Status:
    if not (is_vectors := takes_vectors(options)) and options.model is None:
        options.usage_error(
            "the following arguments are required: --model, unless DATA is an .npy, .npz or Parquet file"
        )
    detector = create_detector(options.detector, **dict(options.settings))
    if getattr(options, "image_size", None) and not detector.makes_heat_maps:
        options.usage_error("--image-size goes only with --detector patches")
    return _fit_vectors(options, detector) if is_vectors else _fit_images(options, detector)


def _fit_images(options: argparse.Namespace, detector: Detector) -> Status:
    images = TrainingImages(options)
    if images.classes is None and "labels" in detector.inputs:
        raise ValueError(
            f"the {options.detector} detector needs classes, but {options.data} has no subfolders of images: "
            "make one per class, or use the default detector"
        )
    check_output(options.out, [options.data, options.val, Path(options.model), *images.paths])
    scale, loaded = chosen_scale(options, images.train_paths), model_of(options)
    if detector.makes_heat_maps:  # a crop would hide defects at the edges
        warn_of_defective_images(options.data, images.train_paths)
        loaded = replace(loaded, preprocess=uncropped(loaded.preprocess, getattr(options, "image_size", None)))
    scorer = _new_scorer(options, loaded.model, detector)
    choose_memory_format(loaded, scorer.precision)
    scorer.fit(*images.batches(scale.applied_to(loaded.preprocess)))
    save_scorer(scorer, loaded, options.out)

    if images.classes is not None:
        print_classes("Classes", sorted(set(images.classes)))
    _report(options, scorer, f"{len(images.paths) - images.skipped.count} images")
    return images.skipped.finish()


def _fit_vectors(options: argparse.Namespace, detector: Detector) -> Status:
    if detector.makes_heat_maps:
        raise ValueError(f"{options.detector} draws heat maps of images, but {options.data} holds vectors")
    train = VectorFile.of(options, Columns())
    val = train.val_of(options)
    if not train.has_labels and detector.inputs & {"labels", "logits", "head"}:
        raise ValueError(
            f"the {options.detector} detector needs classes: pass --labels or --label-column, "
            "or use the default detector"
        )
    check_output(options.out, [options.data, options.val, options.labels, options.val_labels])
    scorer = _new_scorer(options, None, detector).fit(train, val)
    scorer.save(options.out, train.metadata)

    if scorer.classes is not None:
        print_classes("Classes", scorer.classes.tolist())
    _report(options, scorer, f"{train.rows + (val.rows if val else 0)} vectors")
    return Status.OK


def _new_scorer(options: argparse.Namespace, model: nn.Module | None, detector: Detector) -> Scorer:
    settings = {"layers": options.layers, "fit_head": options.fit_head, "seed": options.seed}
    # A program that makes its own namespace may leave these out.
    settings |= {"confidence": getattr(options, "confidence", None), "per_class": getattr(options, "per_class", False)}
    return Scorer(model, detector, options.false_alarm_rate, precision=precision_of(options), **settings).to(
        options.device
    )


def _report(options: argparse.Namespace, scorer: Scorer, count: str) -> None:
    print(
        f"Fitted {options.detector} on {count}, of which {scorer.calibration_size} "
        f"calibrate {promise_of(scorer)}. Wrote {options.out}"
    )
