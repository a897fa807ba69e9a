"""Says in sentences what a study shows about the best detector, for the terminal and the page alike."""

import math
import textwrap
from dataclasses import dataclass

import pandas as pd

from trajkern.detectors.framework.registry import is_built_in
from trajkern.io.atomic import FilePath
from trajkern.study import statistics
from trajkern.study.report.comparison import Comparison, compare_detectors
from trajkern.study.report.resampling import LEVEL

FEWEST_MODELS = 5
"""Statistics over the models are left out below this, where their approximations are too coarse."""

_MOST_NAMES = 10


@dataclass(frozen=True)
class Findings:
    """Holds the comparison over the whole table, and on each model."""

    overall: Comparison
    by_model: dict[str, Comparison]


def find(results: pd.DataFrame, folder: FilePath) -> Findings:
    by_model = {model: compare_detectors(part, folder) for model, part in results.groupby("model", sort=False)}
    return Findings(
        compare_detectors(results, folder) if len(by_model) != 1 else next(iter(by_model.values())), by_model
    )


def summarise(results: pd.DataFrame, folder: FilePath = ".") -> str:
    """Says which detectors cannot be told from the best, on each model and over all, and what that rests on.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        folder: Where relative paths in the column scores start: for `Outcome.results`, the study's `out`.

    Returns:
        The text that `trajkern study` prints.

    Raises:
        ValueError: The table has no AUROC.
    """
    findings = find(results.dropna(subset="auroc"), folder)
    lines = [f"{model}: {verdict(each)}" for model, each in findings.by_model.items()]
    if len(lines) > 1:
        lines.append(f"Mean over the models: {verdict(findings.overall)}")
    lines += filter(None, [worse_than_guessing(findings), " ".join(caveats(findings))])
    of_ranks, enough = rank_verdict(results)
    lines += [of_ranks] if enough else []
    return "\n".join(textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def verdict(comparison: Comparison) -> str:
    table, leaders = comparison.table, comparison.leaders
    name, (auroc, low, high) = table.index[0], table.iloc[0][["auroc", "low", "high"]]
    value = f"{auroc:.1f}" if math.isnan(low) else f"{auroc:.1f} (95% interval {low:.1f} to {high:.1f})"
    if len(table) == 1:
        return f"{name} has a mean AUROC of {value}, and there is no other detector to compare it with."
    if comparison.evidence == "none":
        return (
            f"{name} has the highest mean AUROC, {value}. The table cannot show whether its lead is more than chance."
        )
    if len(leaders) == 1:
        return f"{name} is the best of {len(table)}, by more than chance. Its mean AUROC is {value}."
    highest = f"The detector {name} has the highest mean AUROC, {value}."
    if len(leaders) == len(table):
        return f"None of the {len(table)} detectors can be told from the best. {highest}"
    return (
        f"{len(leaders)} of {len(table)} detectors cannot be told from the best. They are {listed(leaders)}. {highest}"
    )


def caveats(findings: Findings) -> list[str]:
    """Returns sentences on what the verdicts rest on, and what they leave out."""
    every = [findings.overall, *findings.by_model.values()]
    evidence, sentences = {each.evidence for each in every}, []
    if problem := next((each.problem for each in every if each.problem), ""):
        sentences.append(f"Per-sample scores were not used, as {problem}.")
    if "scores" in evidence:
        sentences.append(
            "Detectors are compared by paired resampling of the test images, at 5% for all pairs together."
        )
    if "intervals" in evidence:
        sentences.append("Without per-sample scores, a group is a cautious bound from the table's intervals.")
    if "none" in evidence:
        sentences.append("To tell detectors apart takes per-sample scores or intervals, which `trajkern study` writes.")
    sentences.append("This speaks of these models and OOD sets only.")
    if len(findings.overall.table) > 1:
        sentences.append("The highest AUROC was picked on the test sets, so expect a little less on new data.")
    if dropped := findings.overall.dropped:
        sentences.append(f"Some results are missing, so the overall comparisons leave out {left_out(dropped)}.")
    return sentences


def worse_than_guessing(findings: Findings) -> str:
    """Names the detectors that rank the wrong way round on some model, or returns "" if none does."""
    every = [findings.overall, *findings.by_model.values()]
    if not (names := list(dict.fromkeys(name for each in every for name in _below_chance(each.table)))):
        return ""
    are_built_in = all(is_built_in(part) for name in names for part in str(name).split("+"))
    advice = "" if are_built_in else " A detector of your own must score ID higher."
    return f"Worse than guessing, with OOD images scored higher than ID ones: {listed(names)}.{advice}"


def _below_chance(table: pd.DataFrame) -> list[str]:
    """Returns the detectors whose whole interval is below an AUROC of 50, or without an interval, their mean."""
    return list(table.index[table["high"].fillna(table["auroc"]) < 50])


def rank_verdict(results: pd.DataFrame) -> tuple[str, bool]:
    """Returns what the ranks show about other models like these, and whether there are enough to show them."""
    models, detectors = statistics.mean_aurocs(results).shape
    if models < FEWEST_MODELS or detectors < 3:
        need = f"they need {FEWEST_MODELS} models and 3 detectors, and there are {models} and {detectors}"
        return f"Mean ranks, Friedman's test and the critical-difference diagram are left out: {need}.", False
    (statistic, p), ranks = statistics.friedman(results), statistics.mean_ranks(results)["rank"]
    if math.isnan(p):
        return "Every model ties all the detectors, so there are no ranks to show.", False
    test = f"Friedman's χ² = {statistic:.1f}, {'p < 0.001' if p < 0.001 else f'p = {p:.3f}'}"
    if p > LEVEL:
        return f"Over the {models} models, the ranks differ no more than chance allows ({test}).", True
    difference = statistics.critical_difference(results)
    leaders = list(ranks.index[ranks - ranks.iloc[0] <= difference])
    start = f"Over the {models} models, the detectors rank differently ({test})."
    if len(leaders) == 1:
        return f"{start} {leaders[0]} ranks first, by more than the critical difference of {difference:.1f}.", True
    group = f"{len(leaders)} of {detectors} are within the critical difference, {difference:.1f}, of the best mean rank"
    return f"{start} {group}: {listed(leaders)}.", True


def left_out(dropped: list[tuple[str, str]]) -> str:
    names = [f"the {axis} {name}" for axis, name in dropped]
    too_many = len(names) > _MOST_NAMES + 1
    return listed([*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"] if too_many else names)


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(map(str, names[:-1])), str(names[-1])]))
