"""Score images or vectors with a fitted scorer, and write one row for each."""

import argparse
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trajkern.cli.console import SkippedImages, Status, print_notice
from trajkern.cli.images import image_batches
from trajkern.cli.options import add_saved_model_options, add_scorer_run_options
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import open_for_images, open_for_vectors
from trajkern.cli.vectors import VectorFile, add_vector_options, fitted_columns, takes_vectors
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

_Scored = tuple[Sequence[Iterable[Any]], ScorerOutput]
"""This holds the columns that identify a batch's rows, and their results."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    data = "a folder of images, a .txt list of them, one image, or vectors in an .npy, .npz or Parquet file"
    parser.add_argument("data", type=Path, metavar="DATA", help=data)
    columns = f"columns: path, or a vector's index and any name, then {', '.join(_RESULTS)}"
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help=columns)
    add_saved_model_options(parser)
    parser.add_argument("--false-alarm-rate", type=float, metavar="RATE", help="(default: the rate of the fit)")
    add_scorer_run_options(parser)
    add_vector_options(parser)


def run(options: argparse.Namespace) -> Status:
    return _score_vectors(options) if takes_vectors(options) else _score_images(options)


def _score_images(options: argparse.Namespace) -> Status:
    paths = find_images(options.data).paths
    check_output(options.out, [options.scorer, options.data, options.model and Path(options.model), *paths])
    scorer, loaded = open_for_images(options)
    skipped = SkippedImages()
    batches = image_batches(options, paths, loaded.preprocess, skipped)
    scored = (([batch.paths], scorer(batch.inputs)) for batch in progress_bar("Scoring", " batches", True, batches))
    _write(options, scorer, ["path"], scored, "image")
    return skipped.finish()


def _score_vectors(options: argparse.Namespace) -> Status:
    check_output(options.out, [options.scorer, options.data])
    scorer = open_for_vectors(options)
    file = VectorFile.of(options, fitted_columns(scorer, read_metadata(options.scorer)), labelled=False)

    def scored() -> Iterator[_Scored]:
        start, bad, first_bad = 0, 0, None
        for vectors, _, names in progress_bar("Scoring", " batches", True, file):
            out = scorer(vectors)
            rows = range(start, start := start + len(out.score))
            found = (out.score == -math.inf).nonzero().flatten().tolist()
            bad, first_bad = bad + len(found), rows[found[0]] if found and not bad else first_bad
            yield [rows] if names is None else [rows, names], out
        if bad:
            print_notice(
                f"warning: row {first_bad} has a NaN, an infinity or a value too large to score. Such rows, of which "
                f"there are {bad}, are flagged with a score of -inf"
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "row .* of the input has a NaN")  # the scorer counts within a batch
        _write(options, scorer, ["index", "name"] if file.columns.name else ["index"], scored(), "vector")
    return Status.OK


def _write(
    options: argparse.Namespace, scorer: Scorer, header: list[str], scored: Iterator[_Scored], noun: str
) -> None:
    if options.false_alarm_rate is not None:
        scorer.false_alarm_rate = options.false_alarm_rate
    counts: Counter[bool] = Counter()

    def rows() -> Iterator[Sequence[object]]:
        for identities, out in scored:
            flags = out.is_ood.tolist()
            labels = [None] * len(flags) if out.label is None else out.label.tolist()
            counts.update(flags)
            yield from zip(*identities, labels, out.score.tolist(), out.p_value.tolist(), flags, strict=True)
        if not counts:
            raise ValueError(f"no {noun} in {options.data} could be read")

    write_csv(options.out, [*header, *_RESULTS], rows())
    print(
        f"Flagged {counts[True]} of {counts.total()} {noun}s ({counts[True] / counts.total():.1%}) as OOD, "
        f"at a false-alarm rate of {100 * scorer.false_alarm_rate:g}%. Wrote {options.out}"
    )
    for message in scorer.cautions:  # whoever scores may not have seen the fit
        print(f"From the fit: {message}")
