"""Path probes against the final state and the paper's controls: on clean data, across domains, and under corruption.

    python bench/path_probes.py DATA --cache CACHE --bf16 --seeds 0 1 2
    python bench/path_probes.py DATA --cache CACHE --grocery --seeds 0 1 2

ViT-B/16 is measured on clean CIFAR-100 and Flowers-17 only. The corruptions are re-creations, not CIFAR-100-C's files.
"""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from backbones import SOURCES, Backbone, parser_for
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tables import Row, mean, print_table, select, write_cases

from trajkern import Activations
from trajkern.probes import Interval, compare
from trajkern.probes.training import COSTS

CLEAN = {
    "CIFAR-10": ("cifar10_train", "cifar10_test"),
    "CIFAR-100": ("cifar100_train", "cifar100_test"),
    "Flowers-17": ("flowers17/train", "flowers17/test"),
}
DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
CORRUPTIONS = ("gaussian_noise", "defocus_blur", "contrast", "jpeg_compression", "snow")
SEVERITIES = (1, 3, 5)
HEADER = ["Final state", "Path probes", "Gain", "Over the ensemble", "Over state probes"]


def tuned_peer(train: Activations, test: Activations) -> float:
    """scikit-learn on standardised features, with C chosen on a fifth of train, then fitted on all of it."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    split = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    search = GridSearchCV(pipeline, {"logisticregression__C": COSTS}, cv=split)
    return search.fit(np.asarray(train.features), train.labels).score(np.asarray(test.features), test.labels)


def measure(
    backbone: Backbone, train: Activations, tests: dict[tuple[str, str], str], seeds: list[int]
) -> Iterator[Row]:
    """`tests` maps (table, case) to a set's name."""
    result = compare(train, {name: backbone[name] for name in tests.values()}, seeds=seeds)
    for (table, case), name in tests.items():
        peer = tuned_peer(train, backbone[name]) if table == "clean" else float("nan")
        for number, seed in enumerate(seeds):
            accuracies = {method: values[number] for method, values in result.accuracies[name].items()}
            yield {"table": table, "model": backbone.name, "case": case, "seed": seed, "peer": peer, **accuracies}


def run(backbone: Backbone, seeds: list[int]) -> Iterator[Row]:
    everything = backbone.name != "vit"
    for case, (train, test) in CLEAN.items():
        tests = {("clean", case): test}
        if case == "CIFAR-100" and everything:
            tests |= {("corrupted", f"{c} {s}"): f"{test}~{c}~{s}" for c in CORRUPTIONS for s in SEVERITIES}
        if case != "CIFAR-10" or everything:
            yield from measure(backbone, backbone[train], tests, seeds)
    for target in DOMAINS if everything else ():
        sources = Activations.concatenate(backbone[f"pacs/{domain}"] for domain in DOMAINS if domain != target)
        yield from measure(backbone, sources, {("pacs", target): f"pacs/{target}"}, seeds)


def run_grocery(backbone: Backbone, seeds: list[int]) -> Iterator[Row]:
    return measure(backbone, backbone["grocery/train"], {("clean", "Grocery"): "grocery/test"}, seeds)


def cells(rows: list[Row]) -> list[object]:
    seeds = sorted({row["seed"] for row in rows})
    gains = [
        Interval.over([mean(rows, "updates", seed=seed) - mean(rows, other, seed=seed) for seed in seeds])
        for other in ("final", "ensemble", "states")
    ]
    return [100 * mean(rows, "final"), 100 * mean(rows, "updates"), *gains]


def improved(rows: list[Row]) -> str:
    cases = [select(rows, model=model, case=case) for model, case in {(row["model"], row["case"]) for row in rows}]
    return f"{sum(fmean(r['updates'] - r['final'] for r in case) > 1e-9 for case in cases)}/{len(cases)}"


def print_tables(rows: list[Row]) -> None:
    clean, pacs, corrupted = (select(rows, table=table) for table in ("clean", "pacs", "corrupted"))
    pairs = dict.fromkeys((row["model"], row["case"]) for row in clean)
    groups = {pair: select(clean, model=pair[0], case=pair[1]) for pair in pairs}
    groups["Mean", f"{improved(clean)} improved"] = clean
    lines = [[*pair, 100 * mean(group, "peer"), *cells(group)] for pair, group in groups.items()]
    print_table("Clean accuracy", ["Model", "Data", "scikit-learn", *HEADER], lines)

    shifts = {}
    for title, table in {"PACS": pacs, "Corruptions": corrupted}.items():
        shifts |= {f"{title}, {row['model']}": select(table, model=row["model"]) for row in table}
        shifts[f"{title}, all"] = table
    shifts |= {f"`{name}`": [row for row in corrupted if row["case"].startswith(name)] for name in CORRUPTIONS}
    shifts |= {f"Severity {s}": [row for row in corrupted if row["case"].endswith(str(s))] for s in SEVERITIES}
    lines = [[name, *cells(group), improved(group)] for name, group in shifts.items() if group]
    if lines:
        print_table("Accuracy under shift", ["Cases", *HEADER, "Improved"], lines)


def main() -> None:
    parser = parser_for(__doc__, list(SOURCES))
    parser.add_argument("--grocery", action="store_true", help="measure on the fine-grained grocery.zip instead")
    options = parser.parse_args()
    cases, file = (run_grocery, "probes-grocery.csv") if options.grocery else (run, "probes.csv")
    rows = [row for name in options.models for row in cases(Backbone(name, options), options.seeds)]
    write_cases(options.cache / file, rows)
    print_tables(rows)


if __name__ == "__main__":
    main()
