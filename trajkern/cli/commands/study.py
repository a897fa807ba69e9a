"""Run or resume a study of models, detectors and OOD sets, and write its results and report."""

import argparse
from pathlib import Path

from trajkern.cli.console import Status, print_notice
from trajkern.cli.options import add_run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, metavar="STUDY.toml")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("study"),
        metavar="DIR",
        help="for results.csv, report.html and the other files (default: %(default)s)",
    )
    parser.add_argument("--cache", type=Path, metavar="DIR", help="for the activations (default: cache, in --out)")
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, and list the work and each detector's cost"
    )
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    from trajkern import study
    from trajkern.study.running.main import closing_remarks, run_without_remarks

    if options.dry_run:
        print(study.dry_run(options.study, options.out, cache=options.cache))
        return Status.OK
    outcome = run_without_remarks(options.study, options.out, options.cache, options.device, options.batch_size)
    if not outcome.is_writer:
        return Status.OK
    if not outcome.results.empty:
        print(study.summarise(outcome.results, options.out), end="\n\n")
        print(f"Wrote results.csv and report.html to {options.out}", flush=True)
    if names := outcome.record["unreadable"]:
        print_notice(f"unreadable images left out: {len(names)}, such as {names[0]}; study.json names them all")
    for line in closing_remarks(outcome):
        print_notice(line)
    if outcome.results.empty:
        raise RuntimeError(f"every detector failed; {options.out / 'failures.csv'} has the reasons")
    return Status.IMAGES_SKIPPED if names else Status.OK
