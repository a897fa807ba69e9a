"""Score images or vectors with a fitted scorer, and write one row for each."""

import argparse
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trajkern.cli.console import SkippedImages, Status, print_notice
from trajkern.cli.fitted import check_paths, check_vectors
from trajkern.cli.heat_maps import Overlays, check_can_overlay
from trajkern.cli.images import image_batches
from trajkern.cli.options import add_saved_model_options, add_scorer_run_options, fraction
from trajkern.cli.outputs import check_output
from trajkern.cli.report.scores import ScoreReport
from trajkern.cli.saved import open_for_images, open_for_vectors, promise_of
from trajkern.cli.vectors import VectorFile, add_vector_options, fitted_columns, takes_vectors
from trajkern.core.cautions import collecting_cautions
from trajkern.core.progress import progress_bar
from trajkern.data import find_images
from trajkern.io.storage import read_metadata
from trajkern.io.tables import write_csv
from trajkern.scorer import Scorer, ScorerOutput


class Row(NamedTuple):
    """This is an image's row. A vector's has its index, and any name, in place of the path."""

    path: Path
    label: object
    score: float
    p_value: float
    is_ood: bool


_RESULTS = Row._fields[1:]
_NEEDS_PATCHES = "--heat-maps needs images, and a scorer that was fitted with --detector patches"

_Scored = tuple[Sequence[Sequence[Any]], Any, ScorerOutput]
"""This holds the columns that identify a batch's rows, its inputs, and their results."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    data = "a folder of images, a .txt list of them, one image, or vectors in an .npy, .npz or Parquet file"
    parser.add_argument("data", type=Path, metavar="DATA", help=data)
    columns = f"columns: path, or a vector's index and any name, then {', '.join(_RESULTS)}"
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help=columns)
    parser.add_argument("--report", type=Path, metavar="HTML", help="also write a page that shows the most unusual")
    overlays = "also write each image with its heat map over it; FILE must be fitted with --detector patches"
    parser.add_argument("--heat-maps", type=Path, metavar="DIR", help=overlays)
    add_saved_model_options(parser)
    parser.add_argument("--false-alarm-rate", type=fraction, metavar="RATE", help="(default: the rate of the fit)")
    discoveries = "add a column is_discovery, among whose True rows at most this share is expected to be ID"
    parser.add_argument("--false-discovery-rate", type=_rate, metavar="RATE", help=discoveries)
    add_scorer_run_options(parser)
    add_vector_options(parser)


def run(options: argparse.Namespace) -> Status:
    if options.scorer.is_dir():
        raise ValueError(f"{options.scorer} is a folder: the scorer's file comes first, as in trajkern score FILE DATA")
    with collecting_cautions() as cautions:  # for the page, whose reader may not see the terminal
        return (_score_vectors if takes_vectors(options) else _score_images)(options, cautions)


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number between 0 and 1, not {text!r}")


def _check_outputs(options: argparse.Namespace, inputs: list[Path | None]) -> None:
    check_output(options.out, inputs)
    if options.report is not None:
        if options.report.resolve() == options.out.resolve():
            raise ValueError(f"--report and --out must be two files, but both are {options.out}")
        check_output(options.report, inputs, "--report")


def _score_images(options: argparse.Namespace, cautions: list[str]) -> Status:
    paths = find_images(options.data).paths
    _check_outputs(options, [options.scorer, options.data, options.model and Path(options.model), *paths])
    scorer, loaded = open_for_images(options)
    check_paths(scorer, paths)
    folder = getattr(options, "heat_maps", None)  # a program that makes its own namespace may leave it out
    if folder is not None and not scorer.detector.makes_heat_maps:
        raise ValueError(f"{options.scorer} has the {scorer.detector.name} detector, and {_NEEDS_PATCHES}")
    if folder or options.report:
        check_can_overlay(scorer, loaded.preprocess)
    overlays, skipped = folder and Overlays(folder, options.data, paths), SkippedImages()
    batches = progress_bar("Scoring", " batches", True, image_batches(options, paths, loaded.preprocess, skipped))

    def scored() -> Iterator[_Scored]:
        for batch in batches:
            out = scorer(batch.inputs)
            if overlays:
                assert out.heat_map is not None
                assert scorer.heat_threshold is not None
                overlays.write(batch.paths, out.heat_map, scorer.heat_threshold, scorer.image_scale)
            yield [batch.paths], batch.inputs, out

    _write(options, scorer, ["path"], scored(), "image", cautions)
    if folder:
        print(f"Wrote the heat maps to {folder}. Yellow is the threshold, and a red line surrounds what is over it")
    return skipped.finish()


def _score_vectors(options: argparse.Namespace, cautions: list[str]) -> Status:
    if getattr(options, "heat_maps", None) is not None:
        raise ValueError(f"{options.data} is read as vectors, and {_NEEDS_PATCHES}")
    _check_outputs(options, [options.scorer, options.data])
    scorer = open_for_vectors(options)
    file = VectorFile.of(options, fitted_columns(scorer, read_metadata(options.scorer)), labelled=False)

    def scored() -> Iterator[_Scored]:
        start, bad, first_bad = 0, 0, None
        for vectors, _, names in progress_bar("Scoring", " batches", True, file):
            if not start:
                check_vectors(scorer, vectors)
            out = scorer(vectors)
            rows = range(start, start := start + len(out.score))
            found = (out.score == -math.inf).nonzero().flatten().tolist()
            bad, first_bad = bad + len(found), rows[found[0]] if found and not bad else first_bad
            yield [rows] if names is None else [rows, names], vectors, out
        if bad:
            print_notice(
                f"warning: row {first_bad} has a NaN, an infinity or a value too large to score. Such rows, of which "
                f"there are {bad}, are flagged with a score of -inf"
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "row .* of the input has a NaN")  # the scorer counts within a batch
        _write(options, scorer, ["index", "name"] if file.columns.name else ["index"], scored(), "vector", cautions)
    return Status.OK


def _write(
    options: argparse.Namespace,
    scorer: Scorer,
    header: list[str],
    scored: Iterator[_Scored],
    noun: str,
    cautions: list[str],
) -> None:
    if options.false_alarm_rate is not None:
        scorer.false_alarm_rate = options.false_alarm_rate
    counts: Counter[bool] = Counter()
    report = None if options.report is None else ScoreReport()
    kept: list[ScorerOutput] = []

    def results() -> Iterator[Sequence[object]]:
        for identities, inputs, out in scored:
            flags = out.is_ood.tolist()
            labels = [None] * len(flags) if out.label is None else out.label.tolist()
            counts.update(flags)
            if report is not None:
                report.add(identities, inputs, out)
            if options.false_discovery_rate is not None:
                kept.append(replace(out, logits=out.logits if scorer.per_class else None, heat_map=None, mask=None))
            yield from zip(*identities, labels, out.score.tolist(), out.p_value.tolist(), flags, strict=True)
        if not counts:
            raise ValueError(f"no {noun} in {options.data} could be read")

    header, summary = [*header, *_RESULTS], []
    rows: Iterable[Sequence[object]] = results()
    if options.false_discovery_rate is not None:  # each row's verdict then depends on all the others
        rows = list(rows)
        found = scorer.discoveries(kept, options.false_discovery_rate).tolist()
        header, rows = [*header, "is_discovery"], ((*row, flag) for row, flag in zip(rows, found, strict=True))
        error = min(0.5, math.sqrt(1 / len(found) + 1 / scorer.calibration_size))
        summary.append(
            f"Discoveries at a false discovery rate of {100 * options.false_discovery_rate:g}%: {sum(found)}. "
            f"Estimated share of OOD {noun}s: {scorer.ood_share(kept):.1%}, "
            f"with a standard error of up to {100 * error:.1f} points"
        )
    write_csv(options.out, header, rows)
    share = counts[True] / counts.total()
    flagged = f"Flagged {counts[True]} of {counts.total()} {noun}s ({share:.1%}) as OOD, at {promise_of(scorer)}"
    if report is not None:
        warned = [*cautions, *scorer.cautions]
        report.write(options.report, f"Scores of {options.data}", [flagged, *summary], warned, scorer)
    print(f"{flagged}. Wrote {options.out}" + (report is not None) * f" and {options.report}", *summary, sep="\n")
    for message in scorer.cautions:  # whoever scores may not have seen the fit
        print(f"From the fit: {message}")
