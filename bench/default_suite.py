"""`default` beside the MLP's recipe on the small CIFAR suite: accuracy, and the time to fit and to score.

    python bench/default_suite.py DATA --cache CACHE --seeds 0 1 2

A fit's time includes its split and its search for duplicates, and is less the time to pack its bank once more. Scoring
alternates between the two detectors.
"""

from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter
from typing import Any

from backbones import Backbone, parser_for
from cifar_suite import FAR, NEAR
from tables import Row, mean, print_table, write_cases

import trajkern

NAMES = ("gated-shortfall", "default")


def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = perf_counter()
    function(*arguments, **options)
    return perf_counter() - start


def run(backbone: Backbone, inside: str, seed: int) -> Iterator[Row]:
    train, test = backbone[f"{inside}_train"], backbone[f"{inside}_test"]
    detectors = [trajkern.create_detector(name) for name in NAMES]
    times = {"fit": [seconds(detector.fit, train, seed=seed, progress=False) for detector in detectors]}
    packing = seconds(lambda rows: trajkern.ops.KnnBank(rows).pack(), detectors[0].bank.op.rows)
    times["fit"] = [time - packing for time in times["fit"]]
    for size, calls in ((1, 100), (256, 3)):
        batches = [test[call * size : (call + 1) * size] for call in range(calls)]
        rounds = [[seconds(detector.score, batch) for detector in detectors] for batch in batches]
        times[f"score {size}"] = [1e3 * median(column) for column in zip(*rounds, strict=True)]
    for number, detector in enumerate(detectors):
        case = {"model": backbone.name, "seed": seed, "id": inside, "detector": detector.name}
        case |= {name: values[number] for name, values in times.items()}
        id_scores = detector.score(test)
        for outside in (NEAR[inside], *FAR):
            result = trajkern.metrics.evaluate(id_scores, detector.score(backbone[outside]))
            yield case | {"near": outside not in FAR, "auroc": 100 * result.auroc, "fpr95": 100 * result.fpr95}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    backbones = [Backbone(name, options) for name in options.models]
    for name in NAMES:  # the first fit of a process loads libraries
        trajkern.create_detector(name).fit(backbones[0]["cifar10_train"][::50], progress=False)
    cases = ((backbone, inside, seed) for backbone in backbones for inside in NEAR for seed in options.seeds)
    rows = [row for case in cases for row in run(*case)]
    write_cases(options.cache / "default.csv", rows)

    def cells(**wanted: object) -> list[object]:
        accuracy = [mean(rows, "auroc", near=near, **wanted) for near in (True, False)]
        times = [f"{mean(rows, field, **wanted):.3g}" for field in ("fit", "score 1", "score 256")]
        return [*accuracy, mean(rows, "fpr95", **wanted), *times]

    groups = {name: {"model": name} for name in options.models} | {"All": {}}
    lines = [[title, f"`{name}`", *cells(detector=name, **group)] for title, group in groups.items() for name in NAMES]
    header = ["Near AUROC", "Far AUROC", "All, FPR95", "Fit, s", "Score 1, ms", "Score 256, ms"]
    print_table("The small CIFAR suite", ["Model", "Detector", *header], lines)


if __name__ == "__main__":
    main()
