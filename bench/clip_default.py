"""What the radius of `default` does to its ranking, and to the time of its search, on the splits it was developed on.

python bench/clip_default.py DATA --cache CACHE --models resnet18 --seeds 0 1
"""

import time
from functools import partial
from itertools import islice
from statistics import mean, median

import torch
from backbones import Backbone, parser_for
from development_cases import Case, cases
from tables import print_table
from torch.nn.functional import normalize

import trajkern
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.metrics import evaluate


def seconds(run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(case: Case, seed: int) -> list[str]:
    clipped = trajkern.create_detector("default").fit(case.train, seed=seed, progress=False)
    description, tensors = dump_detector(clipped)
    description["parts"][-1]["state"]["radius"] = None
    near, far = [], []
    for detector in (restore_detector(description, tensors), clipped):
        inside = detector.score(case.test)
        near.append(evaluate(inside, detector.score(case.near)).auroc)
        far.append(mean(evaluate(inside, detector.score(acts)).auroc for acts in case.far.values()))
    cells = [" → ".join(f"{100 * auroc:.2f}" for auroc in pair) for pair in (near, far)]
    for features in (case.test.features, torch.cat([acts.features for acts in case.far.values()])):
        search = partial(clipped.bank.op.topk, normalize(features), clipped.neighbours[-1])
        share = (search()[0][:, -1] > clipped.radius).float().mean()
        gain = median(seconds(search) / seconds(partial(search, at_most=clipped.radius)) for _ in range(9))
        cells.append(f"{share:.1%}, {gain:.2f}×")
    return cells


def main() -> None:
    options = parser_for(__doc__).parse_args()
    lines = [
        [name, case.name, str(seed), *compare(case, seed)]
        for name in options.models
        for seed in options.seeds
        for case in islice(cases(Backbone(name, options), seed), 2)  # the others hold out too few rows for a radius
    ]
    header = ["Model", "ID data", "Seed", "Near AUROC", "Far AUROC", "ID: clipped, gain", "Far: clipped, gain"]
    print_table("Without and with the radius", header, lines)


if __name__ == "__main__":
    main()
