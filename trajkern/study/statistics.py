"""Computes the statistics of the training-effects paper from a table of results.

Seeds share their test images, so they are no replicates: every function first takes the mean over them.

Examples:
    >>> rows = [("resnet", "knn", 90), ("resnet", "msp", 80), ("vit", "knn", 94), ("vit", "msp", 88)]
    >>> results = pd.DataFrame(rows, columns=["model", "detector", "auroc"]).assign(dataset="trees", category="near")
    >>> mean_ranks(results)["rank"].to_dict()
    {'knn': 1.0, 'msp': 2.0}
    >>> anova(results)["share"].round(1).to_dict()
    {'model': 34.6, 'method': 61.5, 'model × method': 3.8, 'residual': 0.0}
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

_FACTORS = {"model": "model", "detector": "method", "category": "category"}
_OF_ONE_SEED = ["seed", "scores", "auroc_low", "auroc_high", "fpr95_low", "fpr95_high"]
_PERMUTATIONS = 9999


class Complete(NamedTuple):
    """Holds a table without missing results, and what `complete` dropped to get it.

    Attributes:
        results: The table, with a row for every combination of the remaining models, detectors and data sets.
        dropped: What was left out, in order, as pairs such as ("detector", "gram").
    """

    results: pd.DataFrame
    dropped: list[tuple[str, str]]


def mean_over_seeds(results: pd.DataFrame) -> pd.DataFrame:
    """Averages each result over the seeds that it has.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        A table with one row for each model, detector and data set. If there were several seeds, it has no seed,
        scores or intervals, and its other columns of text are the first seed's.
    """
    cell = list(results.columns.intersection(["model", "detector", "dataset"]))
    if "seed" not in results or not results.duplicated(cell).any():
        return results
    results = results.drop(columns=_OF_ONE_SEED, errors="ignore")
    numbers = results.select_dtypes("number").columns
    how = {name: "mean" if name in numbers else "first" for name in results if name not in cell}
    return results.groupby(cell, sort=False).agg(how).reset_index()


def complete(results: pd.DataFrame) -> Complete:
    """Drops detectors, models or data sets until no result is missing. Nothing is imputed.

    The one with the largest share of its results missing goes first.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The remaining table, and what was dropped.
    """
    results = mean_over_seeds(results.dropna(subset="auroc"))
    dropped: list[tuple[str, str]] = []
    axes = {axis: pd.factorize(results[axis]) for axis in ("detector", "model", "dataset")}
    kept = np.ones(len(results), bool)
    while True:
        counts = {axis: np.bincount(codes[kept]) for axis, (codes, _) in axes.items()}
        levels = {axis: int(np.count_nonzero(each)) for axis, each in counts.items()}
        if kept.sum() >= math.prod(levels.values()):
            return Complete(results[kept], dropped)
        filled = {axis: np.where(each > 0, each * levels[axis], np.inf) for axis, each in counts.items()}
        axis = min(filled, key=lambda axis: filled[axis].min())
        (codes, names), emptiest = axes[axis], filled[axis].argmin()
        dropped.append((axis, names[emptiest]))
        kept &= codes != emptiest


def anova(results: pd.DataFrame, metric: str = "auroc") -> pd.DataFrame:
    """Analyses the variance by model, method and OOD category, with the data sets of a category as replicates.

    It uses the `complete` table. There the cell counts are proportional, so the effects are orthogonal, and each
    follows from means.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        metric: The column to analyse.

    Returns:
        A table with a row for each effect and for the residual, and the columns df, sum_sq, F, p and share, which is
        in percent. A factor with one level has no effects. F and p are NaN unless a category has two data sets.
    """
    table = complete(results).results
    left, rows = table[metric] - table[metric].mean(), {}
    for factors in (list(each) for order in (1, 2, 3) for each in combinations(_FACTORS, order)):
        effect = left.groupby([table[factor] for factor in factors]).transform("mean")
        left = left - effect
        if freedom := math.prod(table[factor].nunique() - 1 for factor in factors):
            rows[" × ".join(map(_FACTORS.__getitem__, factors))] = freedom, (effect**2).sum()
    freedom = len(table) - 1 - sum(each for each, _ in rows.values())
    result = pd.DataFrame.from_dict(rows | {"residual": (freedom, (left**2).sum())}, "index", columns=["df", "sum_sq"])
    result.loc[result["sum_sq"] < 1e-24 * (table[metric] ** 2).sum(), "sum_sq"] = 0  # only rounding
    mean_squares = result["sum_sq"] / result["df"].where(result["df"] > 0)
    result["F"] = (mean_squares / mean_squares["residual"]).drop("residual")
    result["p"] = stats.f.sf(result["F"], result["df"], freedom)
    result["share"] = 100 * result["sum_sq"] / result["sum_sq"].sum()
    return result


def anova_leaving_out(results: pd.DataFrame, metric: str = "auroc") -> dict[str, pd.DataFrame]:
    """Repeats `anova` without each OOD category in turn.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        metric: The column to analyse.

    Returns:
        The result of `anova` for each category that is left out. It is empty if there is only one category.
    """
    table = complete(results).results
    categories = table["category"].unique() if table["category"].nunique() > 1 else []
    return {category: anova(table[table["category"] != category], metric) for category in categories}


def mean_aurocs(results: pd.DataFrame) -> pd.DataFrame:
    """Averages the AUROCs over the data sets of the `complete` table.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        A table with a row for each model and a column for each detector.
    """
    return complete(results).results.pivot_table("auroc", "model", "detector", sort=False)


def mean_ranks(results: pd.DataFrame) -> pd.DataFrame:
    """Ranks the detectors by mean AUROC on each model, and averages the ranks over the models.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        A table with a row for each detector, best first. Its columns are rank, the ends low and high of Student's
        95% interval for it, cut to the ranks that there are, and auroc.
    """
    means = mean_aurocs(results)
    ranks = means.rank(axis=1, ascending=False)
    half_width = stats.t.ppf(0.975, len(ranks) - 1) * ranks.sem()
    table = pd.DataFrame({"rank": ranks.mean(), "low": ranks.mean() - half_width, "high": ranks.mean() + half_width})
    return table.clip(1, len(table)).assign(auroc=means.mean()).sort_values(["rank", "auroc"], ascending=[True, False])


def friedman(results: pd.DataFrame) -> tuple[float, float]:
    """Runs Friedman's test of whether the detectors rank alike, with the models as blocks.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The statistic χ² and its p-value. Both are NaN with under two models or three detectors, or if all are tied.
    """
    means = mean_aurocs(results)
    if len(means) < 2 or means.shape[1] < 3 or (means.nunique(axis=1) == 1).all():
        return math.nan, math.nan
    test = stats.friedmanchisquare(*means.to_numpy().T)
    return float(test.statistic), float(test.pvalue)


def critical_difference(results: pd.DataFrame) -> float:
    """Computes Nemenyi's critical difference: two mean ranks that are further apart differ, at 5% for all pairs.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The difference, in ranks. It is NaN with under two models or two detectors.
    """
    models, detectors = mean_aurocs(results).shape
    if min(models, detectors) < 2:
        return math.nan
    spread = math.sqrt(detectors * (detectors + 1) / (12 * models))
    return float(stats.studentized_range.ppf(0.95, detectors, np.inf) * spread)


def correlations(results: pd.DataFrame, metric: str = "auroc", baseline: str | None = None) -> pd.DataFrame:
    """Computes Spearman's ρ of accuracy and of ECE with `metric`, over the rows of the table and of groups of them.

    A model's rows are not independent, so p is too small, as in the paper. p_over_models is that of a test which
    shuffles the measure among the models.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        metric: The column to analyse.
        baseline: The model whose accuracy divides the others into two groups, and which counts in both; by default
            `baseline_of(results)`.

    Returns:
        A table with the columns scope, group, measure, rho, p, models, rows and p_over_models. It has a row for each
        group and measure in which both quantities vary.

    Raises:
        ValueError: `baseline` is not one of the models.
    """
    rows = []
    for scope, group, part in _groups(mean_over_seeds(results), baseline):
        for measure in part.columns.intersection(["accuracy", "ece"]):
            pairs = part.dropna(subset=[measure, metric])
            if len(pairs) > 2 and pairs[measure].nunique() > 1 and pairs[metric].nunique() > 1:
                rho, p = stats.spearmanr(pairs[measure], pairs[metric])
                by_model = pairs[[measure, metric]].rank().groupby(pairs["model"].to_numpy()).mean()
                rows.append((scope, group, measure, rho, p, len(by_model), len(pairs), _permutation_p(by_model)))
    return pd.DataFrame(rows, columns=["scope", "group", "measure", "rho", "p", "models", "rows", "p_over_models"])


def baseline_of(results: pd.DataFrame) -> str:
    """Finds the model that the others are compared with.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The name of the model that the column baseline marks, or else of the first model.
    """
    return results["model"].iloc[results["baseline"].eq(True).argmax() if "baseline" in results else 0]


def _permutation_p(pairs: pd.DataFrame) -> float:
    """Returns how often the covariance of two columns is as far from zero when the first is shuffled."""
    first, second = (pairs - pairs.mean()).to_numpy().T
    shuffled = np.random.default_rng(0).permuted(np.tile(first, (_PERMUTATIONS, 1)), axis=1)
    as_large = np.abs(shuffled @ second) >= abs(first @ second) * (1 - 1e-9)  # equal but for rounding counts too
    return float(as_large.sum() + 1) / (_PERMUTATIONS + 1)


def _groups(results: pd.DataFrame, baseline: str | None) -> Iterator[tuple[str, str, pd.DataFrame]]:
    yield "overall", "", results
    if baseline is not None and baseline not in set(results["model"]):
        raise ValueError(f"the baseline {baseline!r} is not among the models")
    if "accuracy" in results:
        level = results.loc[results["model"] == (baseline or baseline_of(results)), "accuracy"].iloc[0]
        yield "baseline", "at or below", results[results["accuracy"] <= level]
        yield "baseline", "at or above", results[results["accuracy"] >= level]
    for scope in results.columns.intersection(["training", "detector"]):
        yield from ((scope, name, part) for name, part in results.groupby(scope, sort=False) if name != "")
