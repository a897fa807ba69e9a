"""Rebuild the report of a results table, or of several that are merged."""

import argparse
from pathlib import Path

from trajkern.cli.console import Status, print_notice
from trajkern.cli.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", type=Path, nargs="+", metavar="results.csv", help="or the folder that has it")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="or a folder (default: report.html beside the table, or merged-report.html beside the first of several)",
    )


def run(options: argparse.Namespace) -> Status:
    from trajkern import study
    from trajkern.study.report.results import RECORD, record_beside

    first, *others = tables = [path / "results.csv" if path.is_dir() else path for path in options.tables]
    results = study.read_results(*tables)
    out = options.out or first.with_name("merged-report.html" if others else "report.html")
    if out.is_dir() or not out.suffix:
        out.mkdir(parents=True, exist_ok=True)
        out /= "report.html"
    check_output(out, tables)
    record = None if others else record_beside(first)
    if not (others or record) and first.with_name(RECORD).is_file():
        print_notice(f"{RECORD} is left out: it was written with another table, or {first} has changed since")
    study.write_report(results, out, record)
    print(f"Wrote {out}, and its tables as {out.stem}-tables.md and {out.stem}-tables.tex")
    return Status.OK
