"""Writes the report of a study, as one HTML file that needs no network."""

import base64
import io
import math
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import pandas as pd

from trajkern.io.atomic import FilePath
from trajkern.io.pages import write_page
from trajkern.study import statistics
from trajkern.study.report import figures
from trajkern.study.report.results import CELL

_HEADINGS = {
    "auroc": "AUROC",
    "auroc_low": "AUROC, low",
    "auroc_high": "AUROC, high",
    "fpr95": "FPR95",
    "fpr95_low": "FPR95, low",
    "fpr95_high": "FPR95, high",
    "fpr95_ood_positive": "FPR95, OOD positive",
    "aupr_in": "AUPR-in",
    "aupr_out": "AUPR-out",
    "auroc_correct_ood": "Correct vs OOD",
    "auroc_incorrect_ood": "Incorrect vs OOD",
    "auroc_correct_incorrect": "Correct vs incorrect",
    "ece": "ECE",
    "rho": "ρ",
    "df": "df",
    "p": "p",
}
_BOTH_FPRS = ("fpr95", "fpr95_ood_positive")
_BY_CORRECTNESS = ("auroc_correct_ood", "auroc_incorrect_ood", "auroc_correct_incorrect")
_DETECTOR_METRICS = ("auroc", *_BOTH_FPRS, "aupr_in", "aupr_out", *_BY_CORRECTNESS)
_ROW_COLUMNS = (*CELL, "category", "auroc", "auroc_low", "auroc_high", "fpr95", "fpr95_low", "fpr95_high", "settings")


def best_detectors(results: pd.DataFrame) -> pd.DataFrame:
    """Finds each model's two best detectors by mean AUROC, among those with results on the most data sets.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        A table with a row for each model, and the columns model, best detector, auroc, next best and its AUROC.

    Example:
        >>> results = pd.DataFrame({"model": "vit", "detector": ["msp", "knn"], "auroc": [81.0, 90.5]})
        >>> best_detectors(results)
          model best detector  auroc next best  its AUROC
        0   vit           knn   90.5       msp       81.0
    """
    rows = []
    for model, part in results.groupby("model", sort=False):
        by_detector = part.groupby("detector", sort=False)["auroc"]
        means = by_detector.mean()[by_detector.size() == by_detector.size().max()]
        best, *others = means.sort_values(ascending=False, kind="stable").items()
        rows.append((model, *best, *next(iter(others), ("", math.nan))))
    return pd.DataFrame(rows, columns=["model", "best detector", "auroc", "next best", "its AUROC"])


def write_report(results: pd.DataFrame, path: FilePath, record: Mapping[str, Any] | None = None) -> None:
    """Writes the tables, statistics and figures of a study as one HTML file.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        path: The file to write. It is replaced only once the new one is complete.
        record: The content of the study's study.json. Without it, the report has no histograms, feature statistics
            or failures.

    Raises:
        OSError: The file cannot be written.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        content = _content(results.dropna(subset="auroc"), record) if results["auroc"].notna().any() else {}
        variables = {"record": record, **(_recorded(record) if record else {}), **content}
        write_page(path, __package__, variables, {"cell": _cell, "heading": _heading, "image": _image})


def _content(results: pd.DataFrame, record: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the template's variables that come from the table of results."""
    results = results.assign(training=results["training"].fillna("") if "training" in results else "")
    present = results.dropna(axis=1, how="all").columns
    comparable, dropped = statistics.complete(results)
    ranks, anova = statistics.mean_ranks(results), statistics.anova(results)
    models = results.groupby("model", sort=False).first()[[c for c in ("training", "accuracy", "ece") if c in present]]
    models["mean AUROC"] = comparable.groupby("model")["auroc"].mean()
    if record:
        details = record["models"]
        models["head"] = pd.Series({name: "fitted" if each["head_fitted"] else "own" for name, each in details.items()})
        models = models.join(pd.DataFrame({name: each["features"] for name, each in details.items()}, dtype=float).T)
    shares = pd.DataFrame({name: table["share"] for name, table in statistics.anova_leaving_out(results).items()})
    means = results.groupby("detector", sort=False)[[name for name in _DETECTOR_METRICS if name in present]].mean()
    baseline, scattered = statistics.baseline_of(results), "accuracy" in present and len(models) > 1
    return {
        "counts": results[CELL].nunique(),
        "baseline": baseline,
        "best": best_detectors(results),
        "dropped": dropped,
        "ranks": ranks.reset_index(),
        "friedman": statistics.friedman(results),
        "detectors": means.sort_values("auroc", ascending=False).reset_index(),
        "by_model": _means(results, "model"),
        "by_category": _means(results, "category"),
        "models": models.reset_index(),
        "anova": anova.drop(columns="sum_sq").reset_index(names="effect"),
        "left_out": shares.reset_index(names="effect", allow_duplicates=True),
        "correlations": statistics.correlations(results),
        "rows": results[[name for name in _ROW_COLUMNS if name in present]],
        "figures": {
            "ranks": figures.ranks(ranks),
            "distributions": figures.distributions(results, baseline),
            "shares": figures.variance_shares(anova),
            "accuracy": scattered and figures.accuracy_against_auroc(comparable, baseline),
            "accuracy_by_category": scattered and figures.accuracy_panels(comparable, "category", baseline),
            "accuracy_by_detector": scattered and figures.accuracy_panels(results, "detector", baseline),
        },
    }


def _recorded(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the template's variables that come from study.json alone."""
    categories = [split["category"] for split in record["splits"] if split["category"]]

    def histograms(kind: str, title: str) -> Any:
        by_model = {
            name: each["histograms"][kind] for name, each in record["models"].items() if each["histograms"][kind]
        }
        return by_model and figures.histograms(by_model, categories, title, log=kind == "activation")

    notes = [(name, note) for name, each in record["models"].items() for note in each["warnings"]]
    return {
        "max_logits": histograms("max_logit", "Largest logit"),
        "activations": histograms("activation", "Activation of a feature"),
        "failures": pd.DataFrame(record["failures"]),
        "notes": pd.DataFrame(notes, columns=["model", "warning"]),
        "splits": pd.DataFrame(record["splits"]),
    }


def _means(results: pd.DataFrame, by: str) -> pd.DataFrame:
    table = results.pivot_table("auroc", "detector", by, sort=False)
    return table.reset_index(allow_duplicates=True)


def _heading(column: str) -> str:
    return _HEADINGS.get(column, column[:1].upper() + column[1:].replace("_", " "))


def _cell(value: Any, column: str = "") -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    if column == "p":
        return "< 0.001" if value < 0.001 else f"{value:.3f}"
    return f"{value:.2f}" if column in ("rho", "F") or abs(value) < 1 else f"{value:.1f}"


def _image(figure: Any) -> str:
    """Returns a figure as the data URL of an SVG. Shown as an image, it can run no script, whatever the names in it."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trajkern"}):
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
