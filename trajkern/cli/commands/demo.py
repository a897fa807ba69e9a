"""Fit on scikit-learn's digits 0 to 4, and detect the other digits and photographs."""

import argparse
import warnings
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from trajkern import Scorer, create_detector, extract, fit_together, metrics, ops, score_together
from trajkern.cli.console import Status
from trajkern.cli.digits import HELD_OUT, KNOWN_DIGITS, OTHER_DIGITS, PHOTOGRAPHS, TRAIN, write_images
from trajkern.cli.options import add_run_options
from trajkern.cli.outputs import write_csv
from trajkern.cli.saved import save_scorer
from trajkern.data import ImageBatches, find_images
from trajkern.errors import SmallDataWarning
from trajkern.models import load_model
from trajkern.scorer.head import Head
from trajkern.scorer.linear import fit_linear

MODEL = "resnet18.a1_in1k"
DETECTORS = ("msp", "mds", "rmds", "mdspp", "rmdspp", "xmds", "knn", "trajectory", "mdspp+trajectory", "default")
OOD_SETS = {OTHER_DIGITS: "near", PHOTOGRAPHS: "far"}

Results = dict[tuple[str, str], metrics.Metrics]  # by detector and OOD set


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the images, the scorer and results.csv here")
    add_run_options(parser)


def run(options: argparse.Namespace) -> Status:
    with TemporaryDirectory(prefix="trajkern-demo-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", SmallDataWarning)  # said once, under the table
        _demonstrate(options.out or Path(scratch), options.device, options.batch_size)
    print()
    for name, text in ops.describe_backends().items():
        print(f"{name}: {text}")
    if options.out:
        print(f"\nWrote the images, digits.safetensors and results.csv to {options.out}")
    return Status.OK


def _demonstrate(folder: Path, device: torch.device, batch_size: int) -> None:
    write_images(folder)
    loaded = load_model(MODEL)
    model = loaded.model.to(device)
    train = find_images(folder / TRAIN)
    sets = {TRAIN: ImageBatches(train.paths, loaded.preprocess, [int(digit) for digit in train.folders], batch_size)}
    for name in (HELD_OUT, *OOD_SETS):
        sets[name] = ImageBatches(find_images(folder / name).paths, loaded.preprocess, batch_size=batch_size)

    print(f"Fitting on {len(train.paths)} handwritten digits, 0 to 4, with {MODEL} on {device}.", flush=True)
    scorer = Scorer(model).fit(sets[TRAIN])
    save_scorer(scorer, loaded, folder / "digits.safetensors")
    print(f"\nFlagged as OOD at a false-alarm rate of {scorer.false_alarm_rate:.0%}:")
    for name in (HELD_OUT, *OOD_SETS):
        flags = torch.cat([scorer(batch.inputs).is_ood for batch in sets[name]])
        print(f"  {name:<14}{int(flags.sum()):>4} of {len(flags)}", flush=True)

    results = _compare_detectors(model, sets)
    _print_table(results)
    print("There are fewer images than features here, which hurts the detectors that fit a covariance.")
    rows = (
        (MODEL, detector, name, OOD_SETS[name], 100 * result.auroc, 100 * result.fpr95)
        for (detector, name), result in results.items()
    )
    write_csv(folder / "results.csv", ("model", "detector", "dataset", "category", "auroc", "fpr95"), rows)


def _compare_detectors(model: nn.Module, sets: Mapping[str, ImageBatches]) -> Results:
    """All detectors share one forward pass, and one linear head for the digits."""
    acts = {name: extract(model, batches, progress=f"Running the model on {name}") for name, batches in sets.items()}
    train = acts.pop(TRAIN)
    assert train.features is not None
    assert isinstance(train.labels, torch.Tensor)
    head = Head(fit_linear(train.features, train.labels, len(KNOWN_DIGITS), progress=True))

    detectors = [create_detector(name) for name in DETECTORS]
    fit_together(detectors, head.apply(train), head=head.fitted)
    scores = {name: score_together(detectors, head.apply(part)) for name, part in acts.items()}
    return {
        (detector, name): metrics.evaluate(scores[HELD_OUT][index], scores[name][index])
        for index, detector in enumerate(DETECTORS)
        for name in OOD_SETS
    }


def _print_table(results: Results) -> None:
    print(f"\n{'':<18}" + "".join(f"{name:>18}" for name in OOD_SETS))
    print(f"{'detector':<18}" + f"{'AUROC':>11}{'FPR95':>7}" * len(OOD_SETS))
    for detector in DETECTORS:
        row = (results[detector, name] for name in OOD_SETS)
        print(f"{detector:<18}" + "".join(f"{100 * cell.auroc:>11.1f}{100 * cell.fpr95:>7.1f}" for cell in row))
