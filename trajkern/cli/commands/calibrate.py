"""Set a fitted scorer's threshold anew, from in-distribution images or vectors that it has not seen."""

import argparse
from pathlib import Path
from typing import Any

from trajkern.cli.console import SkippedImages, Status
from trajkern.cli.images import image_batches
from trajkern.cli.options import add_confidence_option, add_saved_model_options, add_scorer_run_options
from trajkern.cli.outputs import check_output
from trajkern.cli.saved import open_for_images, open_for_vectors, promise_of
from trajkern.cli.vectors import VectorFile, add_vector_options, fitted_columns, takes_vectors
from trajkern.data import find_images
from trajkern.io.storage import read_metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scorer", type=Path, metavar="FILE", help="what `trajkern fit` wrote")
    parser.add_argument("data", type=Path, metavar="DATA", help="images or vectors, as for `score`")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write the result (default: over FILE)")
    add_confidence_option(parser, "what FILE says")
    add_saved_model_options(parser)
    add_scorer_run_options(parser)
    add_vector_options(parser)


def run(options: argparse.Namespace) -> Status:
    out, metadata, skipped = options.out or options.scorer, read_metadata(options.scorer), SkippedImages()
    if is_vectors := takes_vectors(options):
        check_output(out, [options.data])
        scorer = open_for_vectors(options)
        batches: Any = VectorFile.of(options, fitted_columns(scorer, metadata), labelled=False)
    else:
        paths = find_images(options.data).paths
        check_output(out, [options.data, options.model and Path(options.model), *paths])
        scorer, loaded = open_for_images(options)
        batches = image_batches(options, paths, loaded.preprocess, skipped)
    scorer.calibrate(batches, confidence=getattr(options, "confidence", None))
    scorer.save(out, metadata)
    print(
        f"Calibrated {promise_of(scorer)} on {scorer.calibration_size} "
        f"{'vectors' if is_vectors else 'images'}. Wrote {out}"
    )
    return skipped.finish()
