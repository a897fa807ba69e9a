"""Fit a scorer on scikit-learn's digits 0 to 4, then run a small study of every detector on them."""

import argparse
import warnings
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from trajkern import ops
from trajkern.cli.console import Status, report_failures
from trajkern.cli.digits import HELD_OUT, OTHER_DIGITS, PHOTOGRAPHS, TRAIN, write_images
from trajkern.cli.options import add_run_options
from trajkern.cli.saved import save_scorer
from trajkern.core.errors import SmallDataWarning
from trajkern.data import ImageBatches, find_images, open_images
from trajkern.io.atomic import replacing
from trajkern.models import load_model
from trajkern.scorer import Scorer

MODEL = "resnet18.a1_in1k"
STUDY = files("trajkern.cli") / "demo.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="keep the images, the scorer, the study file and its results here"
    )
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    with TemporaryDirectory(prefix="trajkern-demo-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", SmallDataWarning)  # said once, under the table
        folder = options.out or Path(scratch)
        write_images(folder)
        import_module("trajkern.study")  # a missing package is named before the long work
        _fit_and_score(folder, options.device, options.batch_size)
        status = _study(folder, options.device, options.batch_size)
    print()
    for name, text in ops.describe_backends().items():
        print(f"{name}: {text}")
    print(f"\nThe report is {folder / 'report.html'}" if options.out else "\nWith --out DIR, the report is kept.")
    return status


def _fit_and_score(folder: Path, device: torch.device, batch_size: int) -> None:
    loaded, train = load_model(MODEL), find_images(folder / TRAIN)
    print(f"Fitting on {len(train.paths)} handwritten digits, 0 to 4, with {MODEL} on {device}.", flush=True)
    batches = ImageBatches(train.paths, loaded.preprocess, [int(digit) for digit in train.folders], batch_size)
    scorer = Scorer(loaded.model.to(device)).fit(batches)
    save_scorer(scorer, loaded, folder / "digits.safetensors")
    print(f"\nFlagged as OOD at a false-alarm rate of {scorer.false_alarm_rate:.0%}:")
    for name in (HELD_OUT, OTHER_DIGITS, PHOTOGRAPHS):
        batches = open_images(folder / name).batches(loaded.preprocess, batch_size)
        flags = torch.cat([scorer(batch.inputs).is_ood for batch in batches])
        print(f"  {name:<14}{int(flags.sum()):>4} of {len(flags)}", flush=True)


def _study(folder: Path, device: torch.device, batch_size: int) -> Status:
    from trajkern import study
    from trajkern.study.running.main import run_without_remarks

    print("\nComparing every detector that suits any classifier.", flush=True)
    with replacing(path := folder / "trajkern-demo.toml") as draft:
        draft.write_bytes(STUDY.read_bytes())
    outcome = run_without_remarks(path, folder, None, device, batch_size)
    results = outcome.results.rename(columns={"auroc": "AUROC", "fpr95": "FPR95"})
    table = results.pivot_table(["AUROC", "FPR95"], "detector", "category", sort=False)
    print(f"\nMeans over the models, in percent:\n{table.sort_values(('AUROC', 'near'), ascending=False).round(1)}")
    print("There are fewer images than features here, which hurts the detectors that fit a covariance.")
    print("For speed, grad-uncertainty takes the gradient of the head alone.")
    print(f"\n{study.summarise(outcome.results, folder)}")
    report_failures(outcome.failures)
    return Status.FAILED if outcome.failures else Status.OK
