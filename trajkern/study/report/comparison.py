"""Compares the detectors of a table by mean AUROC, on the best evidence that the table has."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from trajkern.io.atomic import FilePath
from trajkern.study import statistics
from trajkern.study.report import resampling
from trajkern.study.report.results import CELL, seeds_of

Evidence = Literal["scores", "intervals", "none"]

_ROUNDING = 0.051  # a spreadsheet may have saved the table with one decimal


@dataclass(frozen=True)
class Comparison:
    """Holds what `compare_detectors` found.

    Args:
        table: A row for each detector, highest first. It has the mean auroc, the ends low and high of a 95% interval
            for it, and p, which is small if another detector is better. Without evidence, all but auroc are NaN.
        evidence: "scores" for paired resampling of the test images, "intervals" for a cautious bound from the table's
            own intervals, or "none".
        dropped: What was left out for its missing results, as in `statistics.complete`.
        problem: Why the per-sample scores that the table names were not used, or "".
    """

    table: pd.DataFrame
    evidence: Evidence
    dropped: list[tuple[str, str]]
    problem: str = ""

    @property
    def leaders(self) -> list[str]:
        """Returns the detectors that cannot be told from the best at 5%, highest first. Without evidence, it is all."""
        return list(self.table.index[~(self.table["p"] <= resampling.LEVEL)])


def compare_detectors(results: pd.DataFrame, folder: FilePath = ".") -> Comparison:
    """Finds the detectors that cannot be told from the best, by mean AUROC over the table's models, sets and seeds.

    The group holds the truly best in 95% of draws of the test images, however many detectors there are. It speaks of
    these models and OOD sets, and not of others. docs/methods/best-detector.md has the method.

    Args:
        results: A table as `read_results` returns, or some of its rows, such as one model's.
        folder: Where relative paths in the column scores start: for `Outcome.results`, the study's `out`.

    Returns:
        Each detector's mean, interval and p-value, and what they rest on.

    Raises:
        ValueError: The table has no AUROC.

    Examples:
        >>> results = pd.DataFrame({"detector": ["msp", "knn", "vim"], "auroc": [70.0, 90.5, 90.0]})
        >>> results = results.assign(model="vit", dataset="trees", category="near")
        >>> results = results.assign(auroc_low=results["auroc"] - 1, auroc_high=results["auroc"] + 1)
        >>> compare_detectors(results).leaders
        ['knn', 'vim']
    """
    if not results["auroc"].notna().any():
        raise ValueError("there are no results to compare")
    cells, dropped = statistics.complete(results)
    means = cells.groupby("detector", sort=False)["auroc"].mean().sort_values(ascending=False, kind="stable")
    evidence: Evidence = "none"
    (variances, p), problem = np.full((2, len(means)), np.nan), ""
    if "scores" in results or "auroc_low" in results:
        rows = _weighted_rows(results, cells)
        residuals = rows.pivot_table("residual", "seed", "detector")[means.index]
        from_seeds = resampling.seed_error(residuals.to_numpy())
        try:
            from_images = _image_error(rows, means.index, Path(folder))
        except ValueError as reason:
            from_images, problem = None, str(reason)
        if from_images is not None:
            error = np.vstack([from_images, from_seeds])
            evidence, variances, p = "scores", (error**2).sum(0), resampling.resampled_p(means.to_numpy(), error)
        elif (deviations := _largest_deviations(rows, means.index)) is not None:
            evidence, variances = "intervals", deviations**2 + (from_seeds**2).sum(0)
            p = resampling.bounded_p(means.to_numpy(), deviations, from_seeds)
    ends = (means.to_numpy() + np.outer([-1, 1], resampling.NORMAL_QUANTILE * np.sqrt(variances))).clip(0, 100)
    return Comparison(
        pd.DataFrame({"auroc": means, "low": ends[0], "high": ends[1], "p": p}), evidence, dropped, problem
    )


def _weighted_rows(results: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows behind `cells`, with each one's weight in its detector's mean and distance from its cell's."""
    rows = results.reindex(columns=[*CELL, "auroc", "auroc_low", "auroc_high", "scores"]).assign(seed=seeds_of(results))
    rows = rows.dropna(subset="auroc").merge(cells[[*CELL, "auroc"]], on=CELL, suffixes=("", "_mean"))
    seeds = rows.groupby(CELL, sort=False)["auroc"].transform("size")
    weights = cells["detector"].nunique() / len(cells) / seeds
    return rows.assign(weight=weights, residual=rows["auroc"] - rows["auroc_mean"])


def _largest_deviations(rows: pd.DataFrame, detectors: pd.Index) -> np.ndarray | None:
    """Bounds the deviation of each mean by the mean of the deviations, which holds whatever their correlation."""
    ends = rows[["auroc_low", "auroc_high"]].astype(float)
    if ends.isna().any(axis=None):
        return None
    widths = ends.sub(rows["auroc"], axis=0).abs().max(axis=1) * rows["weight"]
    return widths.groupby(rows["detector"]).sum()[detectors].to_numpy() / resampling.NORMAL_QUANTILE


def _image_error(rows: pd.DataFrame, detectors: pd.Index, folder: Path) -> np.ndarray | None:
    """Averages each image's placements over models and seeds, which all see that one image, and returns the error."""
    if (unnamed := rows["scores"].isna() | (rows["scores"] == "")).all():
        return None
    if unnamed.any():
        raise ValueError(f"the table names none for {rows.loc[unnamed, 'detector'].iloc[0]}")
    sets = rows["dataset"].nunique()
    samples: dict[str, np.ndarray] = {}
    rows_by_file = defaultdict(list)
    for row in rows[["scores", "detector", "dataset", "auroc", "weight"]].itertuples():
        rows_by_file[folder / str(row.scores)].append(row)
    for path, its_rows in rows_by_file.items():
        scores = _load(path, ["id", *(f"ood/{row.dataset}" for row in its_rows)])
        for row in its_rows:
            inside, outside = resampling.placements(scores["id"], scores[f"ood/{row.dataset}"])
            if abs(inside.mean() - row.auroc) > _ROUNDING:
                raise ValueError(f"{path} gives an AUROC of {inside.mean():.1f} on {row.dataset}, not {row.auroc:.1f}")
            for name, values in {"id": inside, f"ood/{row.dataset}": sets * outside}.items():
                if name not in samples:
                    samples[name] = np.zeros((len(values), len(detectors)), order="F")
                if len(values) != len(samples[name]):
                    raise ValueError(f"{path} has {len(values)} scores in {name}, and others have {len(samples[name])}")
                samples[name][:, detectors.get_loc(row.detector)] += row.weight * values
    return resampling.image_error(list(samples.values()), [1 if name == "id" else 1 / sets for name in samples])


def _load(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    if path.suffix != ".npz" or not path.is_file():
        raise ValueError(f"there is no file of scores {path}")
    try:
        with path.open("rb") as file:
            arrays = np.load(file)
            scores = {name: arrays[name].astype(float) for name in names}
    except (OSError, EOFError, LookupError, ValueError, BadZipFile) as error:
        raise ValueError(f"{path} cannot be read ({error})") from error
    if any(each.ndim != 1 or not each.size or np.isnan(each).any() for each in scores.values()):
        raise ValueError(f"{path} does not hold one number for each image")
    return scores
