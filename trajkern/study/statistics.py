"""The training-effects paper's statistics, on a results table."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import pandas as pd
from scipy import stats

_FACTORS = {"model": "model", "detector": "method", "category": "category"}


class Complete(NamedTuple):
    results: pd.DataFrame
    dropped: list[tuple[str, str]]
    """Such as ("detector", "gram"), in the order of their dropping."""


def complete(results: pd.DataFrame) -> Complete:
    """The treatment of missing cells: nothing is imputed.

    The detector, model or data set with the largest share of its cells missing is dropped, until none is missing.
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
    """Model × method × OOD category, with the data sets of a category as replicates. `share` is in percent.

    In a complete table the cell counts are proportional, so the effects are orthogonal, and each follows from means.
    An effect of a factor with one level is left out. F and p need a category with two data sets.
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
    """`anova` without each OOD category in turn."""
    table = complete(results).results
    categories = table["category"].unique() if table["category"].nunique() > 1 else []
    return {category: anova(table[table["category"] != category], metric) for category in categories}


def mean_aurocs(results: pd.DataFrame) -> pd.DataFrame:
    """Models by detectors, over the data sets of the complete table."""
    return complete(results).results.pivot_table("auroc", "model", "detector", sort=False)


def mean_ranks(results: pd.DataFrame) -> pd.DataFrame:
    """Each detector's rank by mean AUROC, averaged over the models, with Student's 95% interval. Best first."""
    means = mean_aurocs(results)
    ranks = means.rank(axis=1, ascending=False)
    half_width = stats.t.ppf(0.975, len(ranks) - 1) * ranks.sem()
    table = {"rank": ranks.mean(), "low": ranks.mean() - half_width, "high": ranks.mean() + half_width}
    return pd.DataFrame(table | {"auroc": means.mean()}).sort_values(["rank", "auroc"], ascending=[True, False])


def friedman(results: pd.DataFrame) -> tuple[float, float]:
    """χ² and p for the detectors ranking alike, with models as blocks. NaN below two models and three detectors."""
    means = mean_aurocs(results)
    if len(means) < 2 or means.shape[1] < 3 or (means.nunique(axis=1) == 1).all():
        return math.nan, math.nan
    test = stats.friedmanchisquare(*means.to_numpy().T)
    return float(test.statistic), float(test.pvalue)


def correlations(results: pd.DataFrame, metric: str = "auroc", baseline: str | None = None) -> pd.DataFrame:
    """Spearman's ρ of accuracy and of ECE with `metric`, over the table's rows, for groups where both vary.

    `baseline` is by default the table's, or else its first model. It counts as both below and above itself.
    A model's rows are not independent, so p is too small, as in the paper: read it beside `models`.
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
