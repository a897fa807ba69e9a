"""Draws the figures of the report. Each public function returns a matplotlib `Figure`."""

import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from trajkern.core.plotting import literal, new_figure

_WIDTH = 10
_MOST_NAMED_POINTS = 12
_CATEGORY_COLOURS = {"near": "tab:red", "far": "tab:orange", "extreme": "tab:green", "synthetic": "tab:purple"}


def accuracy_against_auroc(results: pd.DataFrame, baseline: str) -> Any:
    """Plots each model's mean AUROC against its ID accuracy."""
    figure = new_figure(_WIDTH, 4.5)
    axes = figure.subplots()
    points = _scatter(axes, results, baseline)
    for model, (accuracy, auroc) in points.iterrows() if len(points) <= _MOST_NAMED_POINTS else ():
        axes.annotate(
            literal(model), (accuracy, auroc), (0, 6), textcoords="offset points", ha="center", fontsize="small"
        )
    axes.margins(0.12)
    axes.set(xlabel="ID accuracy, %", ylabel="Mean AUROC, %")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def accuracy_panels(results: pd.DataFrame, by: str, baseline: str) -> Any:
    """Plots mean AUROC against ID accuracy, with a panel for each value of the column `by`."""
    groups = results.groupby(by, sort=False)
    figure, panels = _grid(groups.ngroups, 6, 1.9, sharex=True, sharey=True)
    for axes, (name, part) in zip(panels, groups, strict=True):
        _scatter(axes, part, baseline, size=14)
        axes.set_title(literal(name), fontsize="medium")
    figure.supxlabel("ID accuracy, %", fontsize="medium")
    figure.supylabel("Mean AUROC, %", fontsize="medium")
    return figure


def variance_shares(anova: pd.DataFrame) -> Any:
    """Draws a bar for each effect's share of the variance."""
    figure = new_figure(_WIDTH, 0.9 + 0.3 * len(anova))
    axes, shares = figure.subplots(), anova["share"].fillna(0).sort_values()
    axes.bar_label(axes.barh(shares.index, shares), fmt="%.1f", padding=3)
    axes.set(xlabel="Share of the variance of AUROC, %", xmargin=0.08)
    return figure


def ranks(table: pd.DataFrame) -> Any:
    """Plots each detector's mean rank, with its interval."""
    figure = new_figure(_WIDTH, 1 + 0.21 * len(table))
    axes = figure.subplots()
    axes.errorbar(table["rank"], range(len(table)), xerr=(table["high"] - table["rank"]).fillna(0), fmt="o")
    axes.set_yticks(range(len(table)), map(literal, table.index))
    axes.set(xlabel="Mean rank over the models; 1 is best", xlim=(0.5, len(table) + 0.5), ylim=(len(table) - 0.4, -0.6))
    axes.grid(axis="y", alpha=0.25)
    return figure


def intervals(table: pd.DataFrame, leaders: list[str]) -> Any:
    """Plots each detector's mean AUROC with its interval, and sets the leaders apart from the beaten."""
    figure = new_figure(_WIDTH, 1.2 + 0.19 * len(table))
    axes, rows, leads = figure.subplots(), np.arange(len(table)), table.index.isin(leaders)
    for chosen, label, style in ((leads, "cannot be told from the best", "C0o"), (~leads, "beaten", "C7x")):
        if len(part := table[chosen]):
            errors = [part["auroc"] - part["low"], part["high"] - part["auroc"]]
            axes.errorbar(part["auroc"], rows[chosen], xerr=errors, fmt=style, markersize=5, label=label)
    axes.set_yticks(rows, map(literal, table.index))
    axes.set(xlabel="Mean AUROC, %", ylim=(len(table) - 0.4, -0.6))
    axes.set_xlim(np.clip(axes.get_xlim(), 0, 100.2))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def critical_difference(mean_ranks: pd.Series, difference: float) -> Any:
    """Draws Demšar's diagram of ascending `mean_ranks`. A bar joins the detectors within `difference` of each other."""
    count, values = len(mean_ranks), mean_ranks.to_numpy()
    ends = np.searchsorted(values, values + difference, "right") - 1
    bars = [(first, last) for first, last in enumerate(ends) if last > first and last not in ends[:first]]
    top, half = 1 + 0.4 * len(bars), math.ceil(count / 2)
    figure = new_figure(_WIDTH, 1.2 + 0.2 * (top + half))
    axes = figure.subplots()
    for number, (name, rank) in enumerate(mean_ranks.items()):
        edge, row, side = (1, number, -1) if number < half else (count, count - 1 - number, 1)
        axes.plot([rank, rank, edge], [0, top + row, top + row], color="0.6", linewidth=0.7, clip_on=False)
        place = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center"}
        axes.annotate(f"{literal(name)} ({rank:.1f})", (edge, top + row), (5 * side, 0), **place)
    for number, (first, last) in enumerate(bars):
        axes.plot(values[[first, last]], [0.5 + 0.4 * number] * 2, "C0", linewidth=3, clip_on=False)
    axes.set(xlim=(1, count), ylim=(top + half, 0), yticks=[])
    axes.set_xticks(np.unique([1, *range(0, count + 1, 1 if count <= 20 else 5 * math.ceil(count / 100))[1:]]))
    axes.set_title(f"Mean rank; 1 is best. The critical difference is {difference:.1f}", fontsize="medium")
    axes.xaxis.tick_top()
    axes.spines[["left", "right", "bottom"]].set_visible(False)
    return figure


def distributions(results: pd.DataFrame, baseline: str) -> Any:
    """Draws a box of AUROCs for each detector, over all OOD sets and then over each category's."""
    order = results.groupby("detector")["auroc"].mean().sort_values().index
    parts = [("all", results), *results.groupby("category", sort=False)]
    figure = new_figure(_WIDTH, 1.2 + 0.23 * len(order))
    panels = figure.subplots(1, len(parts), sharey=True, sharex=True)
    for axes, (name, part) in zip(panels, parts, strict=True):
        values = [part.loc[part["detector"] == detector, "auroc"] for detector in order]
        style = {"flierprops": {"markersize": 2}, "medianprops": {"color": "tab:blue"}, "manage_ticks": False}
        axes.boxplot(values, positions=range(len(order)), orientation="horizontal", widths=0.6, **style)
        own = part[part["model"] == baseline].groupby("detector")["auroc"].mean().reindex(order)
        axes.plot(own, range(len(order)), "d", color="tab:red", markersize=4)
        axes.set_title(literal(name))
        axes.grid(axis="x", alpha=0.25)
    panels[0].set_yticks(range(len(order)), map(literal, order))
    panels[0].set_ylim(-0.7, len(order) - 0.3)
    figure.supxlabel("AUROC, %", fontsize="medium")
    return figure


def histograms(by_model: Mapping[str, Mapping[str, Any]], categories: list[str], title: str, *, log: bool) -> Any:
    """Draws each model's histograms by OOD category, which `categories` gives for each set. Sets count equally."""
    figure, panels = _grid(len(by_model), 3, 2.2)
    for axes, (model, histogram) in zip(panels, by_model.items(), strict=True):
        inside, *outsides = histogram["shares"]
        axes.stairs(inside, histogram["edges"], fill=True, alpha=0.4, label="ID")
        for category, shares in pd.DataFrame(outsides).groupby(np.array(categories), sort=False).mean().iterrows():
            axes.stairs(shares, histogram["edges"], color=_CATEGORY_COLOURS[category], label=category)
        axes.set_title(literal(model), fontsize="medium")
        axes.set_yscale("log" if log else "linear")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.supxlabel(title, fontsize="medium")
    figure.supylabel("Share", fontsize="medium")
    return figure


def _grid(count: int, most_columns: int, row_height: float, **sharing: bool) -> tuple[Any, list[Any]]:
    rows = math.ceil(count / most_columns)
    figure = new_figure(_WIDTH, 0.8 + row_height * rows)
    panels = list(figure.subplots(rows, math.ceil(count / rows), squeeze=False, **sharing).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _scatter(axes: Any, results: pd.DataFrame, baseline: str, size: float = 40) -> pd.DataFrame:
    """Draws a point for each model, coloured by its kind of training, and returns the points."""
    points = results.groupby("model", sort=False)[["accuracy", "auroc"]].mean().dropna()
    training = results.groupby("model", sort=False)["training"].first()
    for (name, part), marker in zip(points.groupby(training, sort=False), cycle("os^Dv<>P"), strict=False):
        axes.scatter(part["accuracy"], part["auroc"], size, marker=marker, label=f" {literal(name or 'models')}")
    if baseline in points.index:
        axes.axvline(points["accuracy"][baseline], color="0.6", linestyle=":", label=" baseline's accuracy")
    return points
