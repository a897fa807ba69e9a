"""Writes the report of a study, as one HTML file that needs no network, and its tables for a paper."""

import base64
import io
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd

from trajkern.io.atomic import FilePath, replacing
from trajkern.io.pages import write_page
from trajkern.study import statistics
from trajkern.study.report import figures, markup, summary
from trajkern.study.report.results import CELL, PIXEL_METRICS, seeds_of
from trajkern.study.report.tables import Table, tables_of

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
    "pixel_auroc": "Pixel AUROC",
    "aupro": "AUPRO",
    "ece": "ECE",
    "rho": "ρ",
    "df": "df",
    "p": "p",
    "p_over_models": "p",
}
_BOTH_FPRS = ("fpr95", "fpr95_ood_positive")
_BY_CORRECTNESS = ("auroc_correct_ood", "auroc_incorrect_ood", "auroc_correct_incorrect")
_DETECTOR_METRICS = ("auroc", *_BOTH_FPRS, "aupr_in", "aupr_out", *_BY_CORRECTNESS, *PIXEL_METRICS)
_ROW_COLUMNS = (
    *(*CELL, "category", "seed", "auroc", "auroc_low", "auroc_high"),
    *("fpr95", "fpr95_low", "fpr95_high", "settings"),
)


def best_detectors(results: pd.DataFrame) -> pd.DataFrame:
    """Finds each model's two highest mean AUROCs, among the detectors with results on the most data sets.

    The lead may be chance: `compare_detectors` tests it.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.

    Returns:
        A table with a row for each model, and the columns model, best detector, auroc, next best and its AUROC.

    Examples:
        >>> results = pd.DataFrame({"model": "vit", "detector": ["msp", "knn"], "auroc": [81.0, 90.5]})
        >>> best_detectors(results)
          model best detector  auroc next best  its AUROC
        0   vit           knn   90.5       msp       81.0
    """
    rows = []
    for model, part in statistics.mean_over_seeds(results).groupby("model", sort=False):
        by_detector = part.groupby("detector", sort=False)["auroc"]
        means = by_detector.mean()[by_detector.size() == by_detector.size().max()]
        best, *others = means.sort_values(ascending=False, kind="stable").items()
        rows.append((model, *best, *next(iter(others), ("", math.nan))))
    return pd.DataFrame(rows, columns=["model", "best detector", "auroc", "next best", "its AUROC"])


def write_report(results: pd.DataFrame, path: FilePath, record: Mapping[str, Any] | None = None) -> None:
    """Writes the tables, statistics and figures of a study as one HTML file.

    Beside report.html, the tables in OpenOOD's layout go to report-tables.md and report-tables.tex.

    Args:
        results: A table with the columns model, detector, dataset, category and auroc, as `read_results` returns.
        path: The file to write. It is replaced only once the new one is complete. Relative paths in the column
            scores start from its folder.
        record: The content of the study's study.json. Without it, the report has no histograms, feature statistics,
            costs or failures.

    Raises:
        OSError: The file cannot be written.
    """
    path, results = Path(path), results.dropna(subset="auroc")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        variables = {"record": record, "stem": path.stem, "tables": [], **(_recorded(record) if record else {})}
        if len(results):
            findings = summary.find(results, path.parent)
            variables |= _answer(findings) | _content(results, record)
            variables["tables"] = _tables(results, findings, record, path.parent)
        write_page(path, __package__, variables, {"cell": _cell, "heading": _heading, "image": _image})
    for suffix, write in {"md": markup.markdown, "tex": markup.latex}.items():
        with replacing(path.with_name(f"{path.stem}-tables.{suffix}")) as draft:
            draft.write_text(write(variables["tables"]), "utf-8", "backslashreplace")


def _answer(findings: summary.Findings) -> dict[str, Any]:
    """Returns the template's variables that say which detectors are best."""
    overall = findings.overall
    return {
        "overall": overall,
        "verdict": summary.verdict(overall),
        "verdicts": pd.DataFrame(
            [(model, summary.verdict(each)) for model, each in findings.by_model.items()], columns=["model", "finding"]
        ),
        "worse_than_guessing": summary.worse_than_guessing(findings),
        "caveats": summary.caveats(findings),
        "intervals": overall.evidence != "none" and figures.intervals(overall.table, overall.leaders),
    }


def _tables(
    results: pd.DataFrame, findings: summary.Findings, record: Mapping[str, Any] | None, folder: Path
) -> list[Table]:
    tables: list[Table] = []
    for model, part in results.groupby("model", sort=False):
        costs = [cost for cost in (record or {}).get("costs", ()) if cost["model"] == model]
        tables += tables_of(part, findings.by_model[model], costs, folder)
    return tables


def _content(rows: pd.DataFrame, record: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the template's variables that describe the results, and the statistics that they can carry."""
    results = statistics.mean_over_seeds(rows)
    results = results.assign(training=results["training"].fillna("") if "training" in results else "")
    present, comparable = results.dropna(axis=1, how="all").columns, statistics.complete(results).results
    models = results.groupby("model", sort=False).first()[[c for c in ("training", "accuracy", "ece") if c in present]]
    models["mean AUROC"] = comparable.groupby("model")["auroc"].mean()
    if record:
        details = record["models"]
        models["head"] = pd.Series({name: "fitted" if each["head_fitted"] else "own" for name, each in details.items()})
        models = models.join(pd.DataFrame({name: each["features"] for name, each in details.items()}, dtype=float).T)
    means = comparable.groupby("detector", sort=False)[[name for name in _DETECTOR_METRICS if name in present]].mean()
    baseline, seeds = statistics.baseline_of(results), seeds_of(rows).unique()
    scattered = "accuracy" in present and comparable["model"].nunique() > 1
    correlations = statistics.correlations(results) if len(models) >= summary.FEWEST_MODELS else None
    if correlations is not None:
        correlations = correlations[correlations["models"] >= summary.FEWEST_MODELS].drop(columns="p")
    columns = [name for name in _ROW_COLUMNS if name in rows and (name != "seed" or len(seeds) > 1)]
    return {
        "counts": results[CELL].nunique(),
        "seeds": seeds,
        "baseline": baseline,
        "fewest_models": summary.FEWEST_MODELS,
        "detectors": means.sort_values("auroc", ascending=False).reset_index(),
        "by_model": _means(comparable, "model"),
        "by_category": _means(comparable, "category"),
        "models": models.reset_index(),
        "correlations": correlations,
        "rows": rows[columns].dropna(axis=1, how="all"),
        **_ranks(comparable),
        **_variance(comparable),
        "figures": {
            "distributions": len(comparable) > len(means) and figures.distributions(comparable, baseline),
            "accuracy": scattered and figures.accuracy_against_auroc(comparable, baseline),
            "accuracy_by_category": scattered and figures.accuracy_panels(comparable, "category", baseline),
            "accuracy_by_detector": scattered
            and correlations is not None
            and figures.accuracy_panels(comparable, "detector", baseline),
        },
    }


def _ranks(results: pd.DataFrame) -> dict[str, Any]:
    sentence, enough = summary.rank_verdict(results)
    if not enough:
        return {"rank_verdict": sentence}
    ranks = statistics.mean_ranks(results)
    diagram = figures.critical_difference(ranks["rank"], statistics.critical_difference(results))
    return {"rank_verdict": sentence, "ranks": ranks.reset_index(), "diagram": diagram}


def _variance(results: pd.DataFrame) -> dict[str, Any]:
    if (results[["model", "detector", "category"]].nunique() > 1).sum() < 2:
        return {}
    anova = statistics.anova(results)
    if not anova["df"]["residual"]:
        anova = anova.drop(index="residual", columns=["F", "p"])
    # With one effect left, its share is 100% whatever the results.
    others = {
        name: table for name, table in statistics.anova_leaving_out(results).items() if (table["df"] > 0).sum() > 1
    }
    shares = pd.DataFrame({name: table["share"] for name, table in others.items()})
    return {
        "anova": anova.drop(columns="sum_sq").reset_index(names="effect"),
        "shares": figures.variance_shares(anova),
        "left_out": shares.reindex(anova.index).reset_index(names="effect", allow_duplicates=True),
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
        "unsupported": pd.DataFrame(record.get("unsupported", ())),
        "too_costly": pd.DataFrame(record.get("left_out", ())),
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
    if column in ("p", "p_over_models"):
        return "< 0.001" if value < 0.001 else f"{value:.3f}"
    return f"{value:.2f}" if column in ("rho", "F") or abs(value) < 1 else f"{value:.1f}"


def _image(figure: Any) -> str:
    """Returns a figure as the data URL of an SVG. Shown as an image, it can run no script, whatever the names in it."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trajkern"}):
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
