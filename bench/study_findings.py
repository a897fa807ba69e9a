"""The figures of docs/measurements/study-findings.md, from the results of studies/imagenette.toml.

python bench/study_findings.py imagenette/results.csv
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from tables import print_table

from trajkern.study import compare_detectors, read_results, statistics
from trajkern.study.config.presets import PAPER_DETECTORS

RESAMPLES = 400
PAPER_SHARES = {
    "model": 9.69,
    "method": 7.08,
    "category": 34.22,
    "model × method": 21.05,
    "model × category": 3.39,
    "method × category": 5.30,
    "model × method × category": 8.66,
    "residual": 10.62,
}
NETWORKS = ("ResNet-50", "ResNet-18")
MODELS = [f"{network} {recipe}" for network in NETWORKS for recipe in ("original", "A1")]
SINGULAR = ["mds", "rmds"]
"""With fewer rows than features, these two are not what they are in the paper."""


def resampled(results: pd.DataFrame) -> pd.DataFrame:
    """Returns each row's AUROC, and then a column for each resample of the test images, which all rows share."""
    random, weights, columns = np.random.default_rng(0), {}, []
    for row in results.itertuples():
        with np.load(row.scores) as file:
            scores = {name: file[name] for name in ("id", f"ood/{row.dataset}")}
        for name, values in scores.items():
            if name not in weights:
                even = np.full(len(values), 1 / len(values))
                weights[name] = np.vstack([even, random.multinomial(len(values), even, RESAMPLES) / len(values)])
        (inside, outside), (of_inside, of_outside) = scores.values(), (weights[name] for name in scores)
        wins = (np.sign(inside[:, None] - outside) + 1) / 2
        columns.append(100 * (of_inside @ wins * of_outside).sum(1))
    return pd.DataFrame(columns, pd.MultiIndex.from_frame(results[["model", "detector", "dataset", "category"]]))


def with_interval(values: object, form: str = ".1f") -> str:
    measured, *others = np.asarray(values)
    low, high = np.percentile(others, [2.5, 97.5])
    return f"{measured:{form}} ({low:{form}} to {high:{form}})".replace("-", "−")


def print_aurocs(title: str, results: pd.DataFrame, aurocs: pd.DataFrame, *, marked: bool) -> None:
    means = aurocs.groupby(["detector", "model"]).mean()
    leaders = {model: compare_detectors(rows).leaders if marked else [] for model, rows in results.groupby("model")}
    by_detector = {name: means.loc[name] for name in results["detector"].unique()}
    lines = []
    for name in [*sorted(by_detector, key=lambda name: -by_detector[name].loc[MODELS[0], 0]), "Mean"]:
        rows = by_detector.get(name, means.loc[list(by_detector)].groupby("model").mean())
        cells = [("**{:.1f}**" if name in leaders[model] else "{:.1f}").format(rows.loc[model, 0]) for model in MODELS]
        changes = [with_interval(rows.loc[f"{each} A1"] - rows.loc[f"{each} original"], "+.1f") for each in NETWORKS]
        lines.append([f"`{name}`" if name in by_detector else name, *cells[:2], changes[0], *cells[2:], changes[1]])
    print_table(title, ["Detector", *MODELS[:2], "Change", *MODELS[2:], "Change"], lines)


def shares(aurocs: pd.DataFrame) -> pd.DataFrame:
    return aurocs.apply(lambda column: statistics.anova(column.rename("auroc").reset_index())["share"])


def print_agreement(aurocs: pd.DataFrame) -> None:
    means = aurocs.groupby(["model", "detector"]).mean()
    lines = []
    for first, second in ((0, 2), (1, 3), (0, 1), (2, 3)):
        one, other = (means.loc[MODELS[number]] for number in (first, second))
        correlations = [spearmanr(one[column], other[column]).statistic for column in means]
        lines.append([MODELS[first], MODELS[second], with_interval(correlations, ".2f")])
    print_table("Rank correlation of the detectors", ["Model", "Model", "Spearman's ρ"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    results = read_results(parser.parse_args().results)
    in_paper, aurocs = results["detector"].isin(PAPER_DETECTORS).to_numpy(), resampled(results)
    print_aurocs("The paper's detectors", results[in_paper], aurocs[in_paper], marked=True)
    print_aurocs("Others", results[~in_paper], aurocs[~in_paper], marked=False)

    regular = in_paper & ~results["detector"].isin(SINGULAR).to_numpy()
    tables = [shares(aurocs[rows]) for rows in (in_paper, regular)]
    lines = [[name, *(with_interval(each.loc[name]) for each in tables), share] for name, share in PAPER_SHARES.items()]
    print_table("Variance shares", ["Effect", "All", "Without mds and rmds", "Paper"], lines)
    print_agreement(aurocs[regular])
    print(f"\n{results.groupby('model')['accuracy'].first().round(1).to_string()}")
    print(f"\n{results[in_paper].pivot_table('auroc', 'model', 'category').round(1)}")


if __name__ == "__main__":
    main()
