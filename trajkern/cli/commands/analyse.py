"""Measure what each block of a model does to a set of images, and test the continuity of their paths."""

import argparse
from dataclasses import replace
from pathlib import Path

from trajkern import analysis
from trajkern.analysis.plots import CONDITIONS, MEASUREMENTS
from trajkern.cli.console import SkippedImages, Status
from trajkern.cli.images import chosen_scale
from trajkern.cli.options import add_labelled_data_argument, add_model_options, add_run_options, model_of, positive
from trajkern.cli.outputs import check_output, write_figure
from trajkern.core.activations import Activations
from trajkern.core.checks import check_seed
from trajkern.core.optional import import_optional
from trajkern.core.sampling import split_by_label
from trajkern.data import open_images
from trajkern.io.tables import write_csv
from trajkern.models import Recorder, stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_labelled_data_argument(parser)
    add_model_options(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("analysis"),
        metavar="DIR",
        help="for profile and continuity, each as .csv and .png (default: %(default)s)",
    )
    parser.add_argument(
        "--max-images", type=positive, default=4000, metavar="N", help="sample a larger set (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    import_optional("matplotlib")
    check_seed(options.seed)
    images = open_images(options.data)
    surplus = max(0, len(images) - options.max_images)
    images = images.take(split_by_label(images.labels or [0] * len(images), surplus, options.seed)[0])
    options.out.mkdir(parents=True, exist_ok=True)
    check_output(options.out / "profile.csv")

    images = replace(images, scale=chosen_scale(options, images))
    loaded, skipped = model_of(options), SkippedImages()
    recorder = Recorder(loaded.model.to(options.device), options.layers)
    acts = Activations.concatenate(stream(recorder, images.batches(loaded.preprocess, options.batch_size, skipped)))
    _report_profile(analysis.profile(acts, seed=options.seed), recorder.layers or [], options.out)
    _report_continuity(analysis.continuity(acts, max_rows=len(acts), seed=options.seed), options.out)
    print(f"\nAnalysed {len(acts)} images. Wrote {options.out}")
    return skipped.finish()


def _report_profile(profile: analysis.Profile, layers: list[str], folder: Path) -> None:
    columns = [getattr(profile, field).tolist() for field in MEASUREMENTS]
    columns += [profile.prototype_accuracy[1:].tolist(), profile.projected.tolist()]
    rows = list(zip(layers[1:], *columns, strict=True))
    write_csv(folder / "profile.csv", ("block", *MEASUREMENTS, "prototype_accuracy", "projected"), rows)
    write_figure(folder / "profile.png", analysis.plot_profiles(profile))
    width = max(map(len, [*layers, "block"]))
    print("block".ljust(width), *(f"{field:>15}" for field in MEASUREMENTS))
    for name, *values, _, projected in rows:
        print(name.ljust(width), *(f"{value:15.3f}" for value in values), *projected * ["(changes the width)"])


def _report_continuity(result: analysis.Continuity, folder: Path) -> None:
    rows = [(field, getattr(result, field)) for field in CONDITIONS]
    rows += [(f"distance_{distance}", r2) for distance, r2 in enumerate(result.by_distance, 1)]
    write_csv(folder / "continuity.csv", ("condition", "r2"), rows)
    write_figure(folder / "continuity.png", analysis.plot_continuity(result))
    print("\nHeld-out R² of predicting the next residual", *(f"{name:<17} {r2:6.3f}" for name, r2 in rows), sep="\n")
