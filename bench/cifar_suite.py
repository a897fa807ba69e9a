"""The small CIFAR suite: each CIFAR as ID, the other as near OOD, and three far OOD sets, on frozen backbones.

    python bench/cifar_suite.py DATA --cache CACHE --bf16 --seeds 0 1 2

It prints every detector's results, the paper's table of what the trajectory adds, and its Figure 5.
"""

from collections.abc import Iterator
from statistics import fmean

import torch
from backbones import Backbone, parser_for
from tables import Row, mean, print_table, select, write_cases
from torch import Tensor

import trajkern
from trajkern.core.activations import FittedHead
from trajkern.detectors import Batch, Detector, register
from trajkern.probes.logistic import fit_linear

NEAR = {"cifar10": "cifar100_test", "cifar100": "cifar10_test"}
FAR = ("mnist_test", "fashion_mnist_test", "textures32_test")
BASES = ("mdspp", "rmds", "xmds", "knn")
RECIPES = ("mdspp+trajectory", "gated-surprise", "gated-shortfall", "default")
LISTED = ("msp", "mds", "rmdspp", *BASES, "trajectory", *RECIPES)

# (base, complement): the paper's mean reduction of FPR95, and its count of improved cases.
PAPER_TABLE = {
    ("mdspp", "trajectory"): (4.33, "131/152"),
    ("rmds", "trajectory"): (8.67, "142/152"),
    ("xmds", "trajectory"): (2.69, "106/152"),
    ("knn", "trajectory"): (8.75, "127/152"),
}
PAPER_FIGURE_5 = {
    ("mdspp", "trajectory"): (3.40, ""),
    ("mdspp", "rmds"): (3.12, ""),
    ("mdspp", "xmds"): (1.46, ""),
    ("mdspp", "random"): (-0.79, ""),
    ("mdspp+rmds", "trajectory"): (2.71, "21/24"),
    ("mdspp+trajectory", "rmds"): (2.45, "22/24"),
}
DETECTORS = tuple(dict.fromkeys([*LISTED, *map("+".join, PAPER_TABLE | PAPER_FIGURE_5)]))


@register("random")
class RandomScore(Detector):
    """The control of Figure 5."""

    needs = ("features",)

    def evaluate(self, batch: Batch) -> Tensor:
        return torch.randn(len(batch.features))


def run(backbone: Backbone, inside: str, seeds: list[int]) -> Iterator[Row]:
    train = backbone[f"{inside}_train"]
    # The head that `Scorer` fits for a frozen backbone.
    weight, bias = fit_linear(train.features, train.labels, int(train.labels.max()) + 1, progress=True)
    sets = {name: backbone[name] for name in (f"{inside}_test", NEAR[inside], *FAR)}
    train, test, *outsides = (acts.replace(logits=acts.features @ weight.T + bias) for acts in (train, *sets.values()))
    for seed in seeds:
        torch.manual_seed(seed)
        detectors = [trajkern.create_detector(detector) for detector in DETECTORS]
        trajkern.fit_together(
            detectors, train, head=FittedHead(weight, bias), final_norm=backbone.final_norm, seed=seed
        )
        id_scores = trajkern.score_together(detectors, test)
        for outside, acts in zip((NEAR[inside], *FAR), outsides, strict=True):
            for detector, *scores in zip(DETECTORS, id_scores, trajkern.score_together(detectors, acts), strict=True):
                result = trajkern.metrics.evaluate(*scores)
                case = {"model": backbone.name, "seed": seed, "id": inside, "ood": outside, "detector": detector}
                category = "far" if outside in FAR else "near"
                yield case | {"category": category, "auroc": 100 * result.auroc, "fpr95": 100 * result.fpr95}


def print_results(rows: list[Row]) -> None:
    def cells(**wanted: object) -> list[float]:
        by_category = [mean(rows, m, category=c, **wanted) for c in ("near", "far") for m in ("auroc", "fpr95")]
        return [*by_category, mean(rows, "fpr95", **wanted)]

    metrics = ["Near AUROC", "Near FPR95", "Far AUROC", "Far FPR95", "All, FPR95"]
    print_table("Detectors", ["Detector", *metrics], [[f"`{name}`", *cells(detector=name)] for name in LISTED])
    for field in ("model", "seed"):
        groups = dict.fromkeys(row[field] for row in rows)
        lines = [[group, f"`{name}`", *cells(detector=name, **{field: group})] for group in groups for name in RECIPES]
        print_table(f"By {field}", [field.capitalize(), "Detector", *metrics], lines)


def print_reductions(title: str, rows: list[Row], paper: dict[tuple[str, str], tuple[float, str]]) -> None:
    def cell(base: str, complement: str, **wanted: object) -> str:
        """A case's FPR95 is first averaged over the seeds."""
        cases = {(row["model"], row["id"], row["ood"]) for row in select(rows, **wanted)}
        before, after = (
            [mean(rows, "fpr95", detector=name, model=model, id=inside, ood=ood) for model, inside, ood in cases]
            for name in (base, f"{base}+{complement}")
        )
        reductions = [first - second for first, second in zip(before, after, strict=True)]
        return f"{fmean(reductions):+.1f} ({sum(each > 1e-9 for each in reductions)}/{len(cases)})"

    lines = [
        [
            *(f"`{name}`" for name in pair),
            *(cell(*pair, **wanted) for wanted in ({"category": "near"}, {"category": "far"}, {})),
            f"{reduction:+.2f}" + f" ({count})" * bool(count),
        ]
        for pair, (reduction, count) in paper.items()
    ]
    print_table(f"{title}: FPR95 points gained (cases improved)", ["To", "Added", "Near", "Far", "All", "Paper"], lines)


def main() -> None:
    options = parser_for(__doc__).parse_args()
    backbones = (Backbone(name, options) for name in options.models)
    rows = [row for backbone in backbones for inside in NEAR for row in run(backbone, inside, options.seeds)]
    write_cases(options.cache / "cases.csv", rows)
    print_results(rows)
    print_reductions("Adding the trajectory", rows, PAPER_TABLE)
    print_reductions("Figure 5", rows, PAPER_FIGURE_5)


if __name__ == "__main__":
    main()
