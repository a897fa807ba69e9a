"""Score images with a fitted scorer, and write one row for each."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trajkern.cli.console import SkippedImages, Status
from trajkern.cli.options import add_run_options, add_saved_model_options, model_choices
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import open_scorer
from trajkern.core.progress import progress_bar
from trajkern.data import ImageBatches, find_images
from trajkern.io.tables import write_csv


class Row(NamedTuple):
    path: Path
    label: object
    score: float
    p_value: float
    is_ood: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder of images, a .txt list of them, or one image")
    parser.add_argument("--out", type=Path, required=True, metavar="CSV", help=f"columns: {', '.join(Row._fields)}")
    add_saved_model_options(parser)
    parser.add_argument("--false-alarm-rate", type=float, metavar="RATE", help="(default: the rate of the fit)")
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    paths = find_images(options.data).paths
    check_output(options.out, [options.scorer, options.data, options.model and Path(options.model), *paths])
    scorer, loaded = open_scorer(
        options.scorer, options.device, options.model, options.architecture, options.verify, **model_choices(options)
    )
    if options.false_alarm_rate is not None:
        scorer.false_alarm_rate = options.false_alarm_rate

    skipped = SkippedImages()
    batches = ImageBatches(paths, loaded.preprocess, batch_size=options.batch_size, on_unreadable=skipped)
    counts: Counter[bool] = Counter()

    def rows() -> Iterator[Row]:
        for batch in progress_bar("Scoring", " batches", True, batches):
            out = scorer(batch.inputs)
            labels = [None] * len(batch.paths) if out.label is None else out.label.tolist()
            flags = out.is_ood.tolist()
            counts.update(flags)
            yield from map(Row, batch.paths, labels, out.score.tolist(), out.p_value.tolist(), flags)
        if not counts:
            raise ValueError(f"no image in {options.data} could be read")

    write_csv(options.out, Row._fields, rows())
    print(
        f"Flagged {counts[True]} of {counts.total()} images ({counts[True] / counts.total():.1%}) as OOD, "
        f"at a false-alarm rate of {100 * scorer.false_alarm_rate:g}%. Wrote {options.out}"
    )
    for message in scorer.cautions:  # whoever scores may not have seen the fit
        print(f"From the fit: {message}")
    return skipped.finish()
