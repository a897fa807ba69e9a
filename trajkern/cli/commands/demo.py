"""Flag unfamiliar digits and find defects on tiles, in about a minute and with no data of yours."""

import argparse
import csv
import os
import shlex
import warnings
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType

from trajkern import ops
from trajkern.cli import tiles
from trajkern.cli.commands import fit, score
from trajkern.cli.console import Status, report_failures
from trajkern.cli.digits import HELD_OUT, NEW_DIGITS, OTHER_DIGITS, PHOTOGRAPHS, TRAIN, write_images
from trajkern.cli.options import add_run_options
from trajkern.core.errors import SmallDataWarning
from trajkern.core.optional import import_optional
from trajkern.io.atomic import replacing

MODEL = "resnet18.a1_in1k"
STUDY = files("trajkern.cli") / "demo.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    out = "keep the images, the scorers, the pages and the comparison's results here (default: trajkern-demo)"
    parser.add_argument("--out", type=Path, metavar="DIR", help=out)
    compare = "then compare every detector on the digits, which takes minutes (default: only with --out)"
    parser.add_argument("--compare", action=argparse.BooleanOptionalAction, help=compare)
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    if (compares := getattr(options, "compare", None)) is None:  # a program's own namespace may leave it out
        compares = options.out is not None  # released programs read the study's files there
    for module in ("sklearn", "timm"):  # a missing package is named before anything is written
        import_optional(module, "scikit-learn timm")
    if compares:
        import_module("trajkern.study")
    write_images(folder := options.out or _default_folder("trajkern-demo"))

    rates = _flag_digits(folder, options) | _find_defects(folder, options)
    print("\nFlagged as out of distribution, at a false-alarm rate of 5%:")
    for name, flags in rates.items():
        print(f"  {name:<46}{sum(flags):>4} of {len(flags):<4}{sum(flags) / len(flags):>5.0%}")
    print("The digits' rate holds on average over fits, and the tiles' with 90% confidence. Small counts vary widely.")
    print(f"\nOpen these in a browser:\n  the flagged digits  {(folder / 'digits.html').absolute().as_uri()}")
    print(f"  the heat maps       {(folder / 'tiles.html').absolute().as_uri()}")
    print("\nThe commands above work on your own folders too.")
    if compares:
        return _compare(folder, options)
    print("`trajkern demo --compare` also compares all the detectors.")
    return Status.OK


def _default_folder(name: str) -> Path:
    return Path(name if os.access(".", os.W_OK) else mkdtemp(prefix=f"{name}-"))


def _flag_digits(folder: Path, options: argparse.Namespace) -> dict[str, list[bool]]:
    print("1. Learn the handwritten digits 0 to 4, then meet all ten digits and some photographs.")
    scorer, digits, photographs = folder / "digits.safetensors", folder / "digits.csv", folder / "photographs.csv"
    _run(options, fit, folder / TRAIN, "--model", MODEL, "--out", scorer)
    _run(options, score, scorer, folder / NEW_DIGITS, "--out", digits, "--report", folder / "digits.html")
    _run(options, score, scorer, folder / PHOTOGRAPHS, "--out", photographs)
    return {
        "new digits 0 to 4 (these are false alarms)": _flags(digits, folder / HELD_OUT),
        "digits 5 to 9": _flags(digits, folder / OTHER_DIGITS),
        "crops of photographs": _flags(photographs, folder / PHOTOGRAPHS),
    }


def _find_defects(folder: Path, options: argparse.Namespace) -> dict[str, list[bool]]:
    print("\n2. Learn good tiles, then find where new ones are damaged. The demo draws these tiles.")
    tiles.write_tiles(images := folder / "tiles")
    scorer, table, new = folder / "tiles.safetensors", folder / "tiles.csv", images / tiles.NEW
    data = images / tiles.TRAIN, "--val", images / tiles.VAL
    _run(options, fit, *data, "--model", MODEL, "--detector", "patches", "--confidence", 0.9, "--out", scorer)
    pages = "--report", folder / "tiles.html", "--heat-maps", folder / "heat-maps"
    _run(options, score, scorer, new, "--out", table, *pages)
    return {
        "new good tiles (these are false alarms)": _flags(table, new / tiles.GOOD),
        "tiles with a scratch, a chip or a spot": [
            flag for kind in tiles.DEFECTS for flag in _flags(table, new / kind)
        ],
    }


def _run(options: argparse.Namespace, command: ModuleType, *arguments: object) -> None:
    """Shows a command as a user would type it, and runs it."""
    words = list(map(str, arguments))
    print(f"\n$ trajkern {command.__name__.rpartition('.')[2]} {shlex.join(words)}", flush=True)
    command.add_arguments(parser := argparse.ArgumentParser())
    command.run(parser.parse_args([*words, f"--device={options.device}", f"--batch-size={options.batch_size}"]))


def _flags(table: Path, images: Path) -> list[bool]:
    """Returns whether `score` flagged each of the images in a folder."""
    with table.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return [row["is_ood"] == "True" for row in csv.DictReader(file) if Path(row["path"]).is_relative_to(images)]


def _compare(folder: Path, options: argparse.Namespace) -> Status:
    from trajkern import study
    from trajkern.study.running.main import run_without_remarks

    print("\n3. Compare every detector on the digits. This takes minutes, and --no-compare leaves it out.", flush=True)
    with replacing(path := folder / "trajkern-demo.toml") as draft:
        draft.write_bytes(STUDY.read_bytes())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SmallDataWarning)  # said once, under the table
        outcome = run_without_remarks(path, folder, None, options.device, options.batch_size)
    results = outcome.results.rename(columns={"auroc": "AUROC", "fpr95": "FPR95"})
    table = results.pivot_table(["AUROC", "FPR95"], "detector", "category", sort=False)
    ranked = table.sort_values(("AUROC", "near"), ascending=False).round(1)
    print(f"\nMeans over the models, in percent:\n{ranked.to_string()}")
    print("There are fewer images than features here, which hurts the detectors that fit a covariance.")
    print("For speed, grad-uncertainty takes the gradient of the head alone.")
    print(f"\n{study.summarise(outcome.results, folder)}\n")
    for name, text in ops.describe_backends().items():
        print(f"{name}: {text}")
    print(f"\nOpen the report in a browser: {(folder / 'report.html').absolute().as_uri()}")
    report_failures(outcome.failures)
    return Status.FAILED if outcome.failures else Status.OK
