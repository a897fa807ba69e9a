"""`default` against the recipe before it, on the splits that it was developed on.

    python bench/develop_default.py DATA --cache CACHE --bf16 --seeds 2 --most-rows 1500

A seed picks which classes are held out as near OOD. Seeds 0 and 1 were used to choose the recipe.
"""

import warnings
from collections.abc import Iterator

from backbones import Backbone, parser_for
from development_cases import cases
from tables import Row, mean, print_table, write_cases

import trajkern

DETECTORS = ("gated-shortfall", "default")


def run(backbone: Backbone, seed: int, most_rows: int) -> Iterator[Row]:
    for case in (case for case in cases(backbone, seed) if len(case.train) <= most_rows):
        detectors = [trajkern.create_detector(name) for name in DETECTORS]
        trajkern.fit_together(detectors, case.train, seed=seed)
        id_scores = trajkern.score_together(detectors, case.test)
        for outside, acts in {"near": case.near, **case.far}.items():
            for name, *scores in zip(DETECTORS, id_scores, trajkern.score_together(detectors, acts), strict=True):
                result = trajkern.metrics.evaluate(*scores)
                row = {"model": backbone.name, "seed": seed, "id": case.name, "ood": outside, "detector": name}
                yield row | {"near": outside == "near", "auroc": 100 * result.auroc, "fpr95": 100 * result.fpr95}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--most-rows", type=int, default=5000, help="leave out the cases with more training rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", trajkern.errors.SmallDataWarning)
    backbones = [Backbone(name, options) for name in options.models]
    rows = [row for backbone in backbones for seed in options.seeds for row in run(backbone, seed, options.most_rows)]
    write_cases(options.cache / "development.csv", rows)

    def cell(inside: str, detector: str) -> str:
        near = mean(rows, "auroc", id=inside, detector=detector, near=True)
        return f"{near:.1f} / {mean(rows, 'fpr95', id=inside, detector=detector, near=False):.1f}"

    lines = [[inside, *(cell(inside, name) for name in DETECTORS)] for inside in dict.fromkeys(r["id"] for r in rows)]
    print_table("Near AUROC / far FPR95", ["ID data", *(f"`{name}`" for name in DETECTORS)], lines)


if __name__ == "__main__":
    main()
