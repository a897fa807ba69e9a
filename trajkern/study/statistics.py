"""Computes the statistics of the training-effects paper from a table of results.

Example:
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

import pandas as pd
from scipy import stats

_FACTORS = {"model": "model", "detector": "method", "category": "category"}


class Complete(NamedTuple):
    """Holds a table without missing results, and what `complete` dropped to get it.

    Args:
        results: The table, with a row for every combination of the remaining models, detectors and data sets.
        dropped: What was left out, in order, as pairs such as ("detector", "gram").
    """

    results: pd.DataFrame
    dropped: list[tuple[str, str]]


def complete(results: pd.DataFrame) -> Complete:
    """Drops detectors, models or data sets until no result is missing. Nothing is imputed.

    The one with the largest share of its results missing goes first.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The remaining table, and what was dropped.
    """
    results, dropped, axes = results.dropna(subset="auroc"), [], ("detector", "model", "dataset")
    while len(results) < (cells := math.prod(results[axis].nunique() for axis in axes)):
        filled = {
            (axis, name): count * results[axis].nunique() / cells
            for axis in axes
            for name, count in results.groupby(axis, sort=False).size().items()
        }
        axis, name = min(filled, key=filled.__getitem__)
        dropped.append((axis, name))
        results = results[results[axis] != name]
    return Complete(results, dropped)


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
        95% interval for it, and auroc.
    """
    means = mean_aurocs(results)
    ranks = means.rank(axis=1, ascending=False)
    half_width = stats.t.ppf(0.975, len(ranks) - 1) * ranks.sem()
    table = {"rank": ranks.mean(), "low": ranks.mean() - half_width, "high": ranks.mean() + half_width}
    return pd.DataFrame(table | {"auroc": means.mean()}).sort_values(["rank", "auroc"], ascending=[True, False])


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


def correlations(results: pd.DataFrame, metric: str = "auroc", baseline: str | None = None) -> pd.DataFrame:
    """Computes Spearman's ρ of accuracy and of ECE with `metric`, over the rows of the table and of groups of them.

    A model's rows are not independent, so p is too small, as in the paper: read it beside the column models.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        metric: The column to analyse.
        baseline: The model whose accuracy divides the others into two groups, and which counts in both; by default
            `baseline_of(results)`.

    Returns:
        A table with the columns scope, group, measure, rho, p, models and rows. It has a row for each group and
        measure in which both quantities vary.

    Raises:
        ValueError: `baseline` is not one of the models.
    """
    rows = []
    for scope, group, part in _groups(results, baseline):
        for measure in part.columns.intersection(["accuracy", "ece"]):
            pairs = part.dropna(subset=[measure, metric])
            if len(pairs) > 2 and pairs[measure].nunique() > 1 and pairs[metric].nunique() > 1:
                rho, p = stats.spearmanr(pairs[measure], pairs[metric])
                rows.append((scope, group, measure, rho, p, pairs["model"].nunique(), len(pairs)))
    return pd.DataFrame(rows, columns=["scope", "group", "measure", "rho", "p", "models", "rows"])


def baseline_of(results: pd.DataFrame) -> str:
    """Finds the model that the others are compared with.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        The name of the model that the column baseline marks, or else of the first model.
    """
    return results["model"].iloc[results["baseline"].eq(True).argmax() if "baseline" in results else 0]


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
