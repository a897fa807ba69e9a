"""The closed-form head against the logistic one, on three tenths of each training set held out.

    python bench/heads.py DATA --cache CACHE --models resnet18 --vectors clinc150.npz

Each cell has the accuracy and the expected calibration error over 15 bins, in percent, and then the cross-entropy.
"""

from pathlib import Path

import numpy as np
import torch
from backbones import Backbone, parser_for
from tables import print_table
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trajkern.core.sampling import split_by_label
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.probes.discriminant import RIDGE, fit_discriminant
from trajkern.probes.logistic import fit_linear

SETS = ("cifar10_train", "cifar100_train", "grocery/train", "flowers17/train", "imagenette/train")
BINS = 15


def quality(logits: Tensor, columns: Tensor) -> tuple[float, float, float]:
    confidence, predicted = logits.softmax(1).max(1)
    right = (predicted == columns).float()
    gaps = (confidence * BINS).long().clamp_max(BINS - 1).bincount(confidence - right)
    return 100 * float(right.mean()), 100 * float(gaps.abs().sum()) / len(right), float(cross_entropy(logits, columns))


def measure(features: Tensor, columns: Tensor, seeds: list[int], ridges: list[float]) -> list[str]:
    results = []
    for seed in seeds:
        fit, held = split_by_label(columns, round(0.3 * len(columns)), seed)
        moments = ClassMoments(features.shape[1], features.device)
        moments.add(features[fit], columns[fit])
        heads = [fit_linear(features[fit], columns[fit], len(moments.counts), progress=False)]
        heads += [fit_discriminant(moments, ridge) for ridge in ridges]
        results.append([quality(linear(features[held], *head), columns[held]) for head in heads])
    return ["{:.1f}, {:.1f}, {:.2f}".format(*cell) for cell in np.mean(results, 0)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vectors", nargs="+", type=Path, default=[], help=".npz files of `features` and `labels`")
    parser.add_argument("--ridges", nargs="+", type=float, default=[RIDGE])
    options = parser.parse_args()
    sets = {(model, name): Backbone(model, options)[name] for model in options.models for name in SETS}
    cases = {key: (acts.features, acts.labels) for key, acts in sets.items()}
    for path in options.vectors:
        with np.load(path) as arrays:
            columns = np.unique(arrays["labels"], return_inverse=True)[1]
            cases["vectors", path.stem] = torch.from_numpy(arrays["features"]).float(), torch.from_numpy(columns)
    print_table(
        "Accuracy, calibration error and cross-entropy",
        ["Model", "Data", "Logistic", *(f"Discriminant, ridge {ridge:g}" for ridge in options.ridges)],
        ([*key, *measure(*case, options.seeds, options.ridges)] for key, case in cases.items()),
    )


if __name__ == "__main__":
    main()
