"""How often `confidence`, `per_class` and `discoveries` keep their promises, on the scores of real images.

    python bench/promises.py DATA --cache CACHE

ID is CIFAR-10. The ResNet-20 (DATA/cifar10_resnet20.safetensors) was trained on its training set, so only the 1,000
test images calibrate and measure. The frozen ResNet-18 has seen none, so 2,000 of the 5,000 training images fit and the
rest calibrate and measure. Near OOD is 1,000 of CIFAR-100's images, and far OOD is scikit-learn's digits.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import image_sets
import numpy as np
import torch
from backbones import IMAGENET_MOMENTS, Backbone, parser_for
from safetensors.torch import load_file
from tables import print_table
from torch import Tensor

import trajkern
from trajkern import Activations, Scorer, ScorerOutput
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.class_calibration import ClassCalibration
from trajkern.scorer.discoveries import discoveries_in, ood_share_of

sys.path.append(str(Path(__file__).parents[1] / "tests/scorer"))
from resnet20 import ResNet20

RATE, CONFIDENCE, DISCOVERY_RATE, CLASSES = 0.05, 0.9, 0.1, 10
SETTINGS = {"Neither": (None, False), "confidence": (CONFIDENCE, False), "per_class": (None, True)}
SETTINGS["Both"] = CONFIDENCE, True
RATE_COLUMNS = ["Flagged", "Fits within 5%", "Worst class", "Fits with all classes within 5%"]
FIT_ROWS, BATCH = 2000, 400


class Scores(NamedTuple):
    score: Tensor
    logits: Tensor

    def take(self, index: np.ndarray) -> "Scores":
        return Scores(self.score[index], self.logits[index])

    def calibration(self, confidence: float | None, per_class: bool) -> Calibration:
        if per_class:
            return ClassCalibration(self.score, self.logits.argmax(1), CLASSES, confidence)
        return Calibration(self.score, confidence)

    def judged(self, calibration: Calibration) -> ScorerOutput:
        sums = torch.zeros(len(self.score), 1)
        return ScorerOutput(self.logits, *calibration.judge(self.score, sums, self.logits, RATE), None)


def scored(scorer: Scorer, **sets: Activations) -> dict[str, Scores]:
    return {name: Scores((out := scorer(rows)).score, out.logits) for name, rows in sets.items()}


def trained_scores(data: Path) -> dict[str, Scores]:
    model = ResNet20()
    model.load_state_dict(load_file(data / "cifar10_resnet20.safetensors"))

    def extract(name: str) -> Activations:
        images, labels = image_sets.read_set(data, name)
        pixels = np.stack([image.convert("RGB") for image in images])
        inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - IMAGENET_MOMENTS[0]) / IMAGENET_MOMENTS[1]
        return trajkern.extract(model, inputs.split(50), progress=name).replace(labels=labels)

    scorer = Scorer(None).fit(extract("cifar10_train"))  # its own calibration set is not used
    return scored(scorer, inside=extract("cifar10_test"), near=extract("cifar100_test"), far=extract("digits~32"))


def frozen_scores(backbone: Backbone) -> dict[str, Scores]:
    known, order = backbone["cifar10_train"], np.random.default_rng(0).permutation(5000)
    sets = {"near": backbone["cifar100_train"][order[:1000]], "far": backbone["digits~32"]}
    return scored(Scorer(None).fit(known[order[:FIT_ROWS]]), inside=known[order[FIT_ROWS:]], **sets)


def shares(out: ScorerOutput) -> list[float]:
    """Returns the share that is flagged overall, and then in each predicted class."""
    flags, columns = out.is_ood.double(), out.logits.argmax(1)
    return [float(flags.mean()), *(float(flags[columns == column].mean()) for column in range(CLASSES))]


def rate_figures(results: list[list[float]]) -> list[float]:
    overall, classes = np.array(results)[:, 0], np.array(results)[:, 1:]
    figures = overall.mean(), (overall <= RATE).mean(), classes.mean(0).max(), (classes <= RATE).all(1).mean()
    return [100 * float(figure) for figure in figures]


def resampled(sets: dict[str, Scores], draws: int) -> Iterator[list[object]]:
    """Draws calibration sets with replacement, so that a fit's share of all the ID images is its true rate."""
    inside = sets["inside"]
    for size, name in [(200, "Neither"), (200, "confidence"), *((1500, name) for name in SETTINGS)]:
        random, results, caught = np.random.default_rng(0), [], []
        for _ in range(draws):
            calibration = inside.take(random.integers(len(inside.score), size=size)).calibration(*SETTINGS[name])
            results.append(shares(inside.judged(calibration)))
            caught.append(float(sets["near"].judged(calibration).is_ood.double().mean()))
        yield [size, name, *rate_figures(results), 100 * float(np.mean(caught))]


def whole_fits(known: Activations, fits: int) -> Iterator[list[object]]:
    """Runs `fit` without `val` on random rows, and counts its false alarms on the others."""
    results: dict[str, list[list[float]]] = {name: [] for name in ("Neither", "confidence", "per_class")}
    for seed in range(fits):
        order = np.random.default_rng(seed).permutation(len(known))
        train, test = known[order[:FIT_ROWS]], known[order[FIT_ROWS:]]
        scorer = Scorer(None, seed=seed).fit(train)
        results["Neither"].append(shares(out := scorer(test)))
        bounded = Calibration(scorer.calibration_scores, CONFIDENCE)  # what setting `confidence` does, but quicker
        results["confidence"].append(shares(Scores(out.score, out.logits).judged(bounded)))
        results["per_class"].append(shares(Scorer(None, seed=seed, per_class=True).fit(train)(test)))
    return ([name, *rate_figures(each)] for name, each in results.items())


def batches(sets: dict[str, Scores], draws: int) -> Iterator[list[object]]:
    """Calibrates on 600 ID images, and judges a batch of other images."""
    inside = sets["inside"]
    for kind, share, per_class in [
        ("far", 0, 0),
        ("far", 0.05, 0),
        ("far", 0.25, 0),
        ("near", 0.25, 0),
        ("far", 0.25, 1),
    ]:
        random, count, outside, results = np.random.default_rng(0), round(share * BATCH), sets[kind], []
        for _ in range(draws):
            order = random.permutation(len(inside.score))
            calibration = inside.take(order[:600]).calibration(None, bool(per_class))
            parts = (
                inside.take(order[600 : 600 + BATCH - count]),
                outside.take(random.permutation(len(outside.score))[:count]),
            )
            outputs = [part.judged(calibration) for part in parts if len(part.score)]
            flags = discoveries_in(outputs, calibration, DISCOVERY_RATE)
            false, true = int(flags[: BATCH - count].sum()), int(flags[BATCH - count :].sum())
            results.append((false / max(1, false + true), true / max(1, count), ood_share_of(outputs, calibration)))
        false_share, caught, estimate = 100 * np.array(results).T
        case = f"{share:.0%} {kind}{', per_class' * per_class}" if count else "None"
        yield [case, false_share.mean(), caught.mean(), f"{estimate.mean():.1f} ± {estimate.std():.1f}"]


def main(options: argparse.Namespace) -> None:
    backbone = Backbone("resnet18", options)
    if options.draws:
        models = {"ResNet-20": trained_scores(options.data), "ResNet-18": frozen_scores(backbone)}
        lines = ([name, *line] for name, sets in models.items() for line in resampled(sets, options.draws))
        print_table("Calibration sets, in percent", ["Model", "n", "Setting", *RATE_COLUMNS, "Near OOD caught"], lines)
        lines = ([name, *line] for name, sets in models.items() for line in batches(sets, options.draws))
        print_table("Batches, in percent", ["Model", "OOD", "False discoveries", "Caught", "Estimated share"], lines)
    if options.fits:
        lines = whole_fits(backbone["cifar10_train"], options.fits)
        print_table("Whole fits of ResNet-18, in percent", ["Setting", *RATE_COLUMNS], lines)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--draws", type=int, default=1000, help="calibration sets for each line")
    parser.add_argument("--fits", type=int, default=150)
    warnings.simplefilter("ignore")  # of small classes and small calibration sets, whose effects are measured here
    main(parser.parse_args())
