"""Lays results out as OpenOOD does: a row for each detector, and a column for each OOD set and category."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import pandas as pd

from trajkern.study.report.comparison import Comparison, compare_detectors
from trajkern.study.report.results import seeds_of
from trajkern.study.report.summary import left_out, listed

METRICS = {
    "auroc": "AUROC in percent; higher is better",
    "fpr95_ood_positive": "FPR95 as in OpenOOD, the percentage of ID rejected when 95% of OOD is; lower is better",
    "fpr95": "FPR95 as in most papers, the percentage of OOD accepted when 95% of ID is; lower is better",
}
_GROUPS = {"near": "Near-OOD", "far": "Far-OOD", "extreme": "Extreme", "synthetic": "Synthetic"}


class Cell(NamedTuple):
    """Holds a number as it is shown. The deviation is over the seeds, and empty if there is one."""

    value: float = math.nan
    text: str = ""
    deviation: str = ""
    bold: bool = False


class Column(NamedTuple):
    """Names a column and the group above it. It shows the mean over `sets`."""

    group: str
    name: str
    sets: tuple[str, ...] = ()
    is_mean: bool = False


@dataclass(frozen=True)
class Table:
    """Holds one model's results in one metric, with a list of cells for each detector."""

    model: str
    metric: str
    caption: str
    columns: list[Column]
    rows: dict[str, list[Cell]]

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Returns the headings above the columns, each with the number of columns under it."""
        names = [column.group for column in self.columns]
        return [(name, names.count(name)) for name in dict.fromkeys(names)]


def tables_of(
    results: pd.DataFrame, comparison: Comparison, costs: Sequence[Mapping[str, Any]], folder: Path
) -> Iterator[Table]:
    """Yields a table for each metric of one model, whose `results`, `comparison` and `costs` these are."""
    columns, rows = _columns(results), results.assign(seed=seeds_of(results)).to_dict("records")
    detectors = list(dict.fromkeys([*comparison.table.index, *results["detector"]]))
    bold = {column: _leaders(results, column, comparison, folder) for column in columns if column.is_mean}
    beside = _accuracy_and_costs(rows, costs)
    for metric, meaning in METRICS.items():
        values: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for row in rows:
            if pd.notna(row.get(metric)):
                values[row["detector"], row["dataset"]][row["seed"]] = row[metric]
        if not values:
            continue
        seeds, marked = {len(each) for each in values.values()}, bold if metric == "auroc" else {}
        cells = {
            name: [
                _mean([values[name, each] for each in column.sets])._replace(bold=name in marked.get(column, ()))
                for column in columns
            ]
            + [by_detector.get(name, Cell()) for by_detector in beside.values()]
            for name in detectors
        }
        notes = [f"{meaning}."]
        if max(seeds) > 1:
            count = f"{min(seeds)} to {max(seeds)}" if len(seeds) > 1 else max(seeds)
            notes.append(f"Mean ± standard deviation over {count} seeds, on the same test images{_redrawn(results)}.")
        if any(marked.values()):
            notes.append("In a column that has bold, it marks those that cannot be told from the best, at 5%.")
            if comparison.dropped:
                notes.append(f"For missing results, the comparison leaves out {left_out(comparison.dropped)}.")
        if costs:
            notes.append("Time is per image, beyond the model's own pass" + _forward(costs))
        yield Table(rows[0]["model"], metric, " ".join(notes), [*columns, *beside], cells)


def _redrawn(results: pd.DataFrame) -> str:
    """Names the sets whose images differ between the seeds, as synthetic ones do."""
    if "ood_split" not in results:
        return ""
    counts = results.groupby("dataset", sort=False)["ood_split"].nunique()
    return f", except that each seed draws {listed(names)} anew" if (names := list(counts.index[counts > 1])) else ""


def _columns(results: pd.DataFrame) -> list[Column]:
    categories = dict(zip(results["dataset"], results["category"], strict=True))
    columns, order = [], dict.fromkeys([*_GROUPS, *categories.values()])
    for category in (each for each in order if each in categories.values()):
        sets = tuple(name for name, its in categories.items() if its == category)
        group = _GROUPS.get(category, category or "Other")
        columns += [Column(group, name, (name,), is_mean=len(sets) == 1) for name in sets]
        columns += [Column(group, "Mean", sets, is_mean=True)] if len(sets) > 1 else []
    several = len(set(categories.values())) > 1
    return [*columns, Column("", "All sets", tuple(categories), is_mean=True)] if several else columns


def _leaders(results: pd.DataFrame, column: Column, whole: Comparison, folder: Path) -> list[str]:
    part = results[results["dataset"].isin(column.sets)]
    if whole.evidence == "none" or part["detector"].nunique() < 2:
        return []
    comparison = whole if len(part) == len(results) else compare_detectors(part, folder)
    is_of_this_mean = comparison.evidence != "none" and all(axis != "dataset" for axis, _ in comparison.dropped)
    return comparison.leaders if is_of_this_mean else []


def _mean(sets: list[dict[str, float]]) -> Cell:
    """Returns the mean over sets, each with a value for each seed. It is empty if a set has none."""
    if not all(sets):
        return Cell()
    mean = fmean(fmean(each.values()) for each in sets)
    by_seed = [fmean(each[seed] for each in sets) for seed in sets[0] if all(seed in each for each in sets)]
    return Cell(mean, f"{mean:.2f}", f"{stdev(by_seed):.2f}" if len(by_seed) > 1 else "")


def _accuracy_and_costs(rows: list[Any], costs: Sequence[Mapping[str, Any]]) -> dict[Column, dict[str, Cell]]:
    accuracies: dict[str, dict[str, float]] = defaultdict(dict)
    times, sizes = defaultdict(list), defaultdict(list)
    for row in rows:
        if pd.notna(row.get("accuracy")):
            accuracies[row["detector"]][row["seed"]] = row["accuracy"]
    for cost in costs:
        if cost["score_ms"] is not None and cost["extra_ms"] is not None:
            times[cost["detector"]].append(cost["score_ms"] + cost["extra_ms"])
        if cost["size_bytes"] is not None:
            sizes[cost["detector"]].append(cost["size_bytes"] / 1e6)
    columns = {
        Column("", "ID accuracy"): {name: _mean([each]) for name, each in accuracies.items()},
        Column("", "Time, ms"): {name: _two_digits(fmean(each)) for name, each in times.items()},
        Column("", "Size, MB"): {name: _two_digits(fmean(each)) for name, each in sizes.items()},
    }
    return {column: cells for column, cells in columns.items() if cells}


def _forward(costs: Sequence[Mapping[str, Any]]) -> str:
    times = [cost["forward_ms"] for cost in costs if cost["forward_ms"] is not None]
    return (f" of {_two_digits(fmean(times)).text} ms" if times else "") + "; size is the saved detector's."


def _two_digits(value: float) -> Cell:
    if value < 0.001:
        return Cell(value, "<0.001")
    return Cell(value, f"{value:.{min(3, max(0, 1 - math.floor(math.log10(value))))}f}")
