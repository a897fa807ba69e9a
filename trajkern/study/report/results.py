"""Writes the table of results, reads it back, and merges several."""

import csv
import io
import json
import logging
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from trajkern.core.errors import StudyError
from trajkern.data.files import composed
from trajkern.data.text import read_text
from trajkern.io.atomic import FilePath
from trajkern.io.tables import original, write_csv
from trajkern.study.config.digests import file_hash

CELL = ["model", "detector", "dataset"]
METRICS = (
    *("auroc", "fpr95", "fpr95_ood_positive", "aupr_in", "aupr_out", "auroc_low", "auroc_high", "fpr95_low"),
    *("fpr95_high", "auroc_correct_ood", "auroc_incorrect_ood", "auroc_correct_incorrect", "accuracy", "ece"),
)
COLUMNS = (*CELL, "category", *METRICS, "training", "baseline", "settings", "seed", "id_split", "ood_split", "scores")
PIXEL_METRICS = ("pixel_auroc", "aupro")
"""Only a study with masks has these columns."""
RECORD = "study.json"
MAX_TABLE_BYTES = 50_000_000

_NAMES = (*CELL, "category", "training")
_LONGEST_HEADER = 10_000
_HEADER_RULE = "its first line must name the columns"


def write_results(path: Path, results: pd.DataFrame) -> None:
    write_csv(path, list(results.columns), results.astype(object).where(results.notna(), None).to_numpy().tolist())


def read_results(*paths: FilePath) -> pd.DataFrame:
    r"""Reads one table of results from a CSV file, or reads several and merges them.

    Args:
        *paths: The files. Each needs the columns model, detector, dataset, category and auroc, in percent.

    Returns:
        A table of the rows that have an AUROC. The paths in its column scores, if it has one, are made absolute.

    Raises:
        StudyError: A file is not such a table, or the tables cannot be merged.
        OSError: A file cannot be read.

    Examples:
        >>> _ = Path("mine.csv").write_text("Model;Detector;Dataset;Category;AUROC\nvit;knn;trees;near;90,5%\n")
        >>> read_results("mine.csv")
          model detector dataset category  auroc
        0   vit      knn   trees     near   90.5
    """
    return merge([_read(Path(path)) for path in paths])


def merge(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Joins tables of results that were fitted, tuned and tested on the same images.

    Args:
        tables: The tables. If there are several, each needs the columns id_split and ood_split, which `run` writes.

    Returns:
        One table, in which a result that several of them have appears once for each seed.

    Raises:
        StudyError: The hashes of the splits differ or are missing, a data set has two categories, or there are two
            different results for the same model, detector, data set and seed.
    """
    merged = pd.concat(tables, ignore_index=True)
    keys = merged.reindex(columns=[*CELL, "auroc", "id_split", "ood_split"]).replace("", None)
    keys = keys.assign(seed=seeds_of(merged), table=[n for n, table in enumerate(tables) for _ in range(len(table))])
    if len(tables) > 1 and keys[["id_split", "ood_split"]].isna().any(axis=None):
        raise StudyError(["tables are merged only if each has id_split and ood_split, to show that their data agree"])
    _check_splits(keys, "id_split", "these results come from different ID or validation splits")
    varying = keys.groupby("dataset")["ood_split"].transform("nunique") > 1
    for dataset, part in keys[varying].groupby("dataset"):
        _check_splits(part, "ood_split", f"the results on {dataset} come from different splits")
    if ((counts := merged.groupby("dataset")["category"].nunique()) > 1).any():
        raise StudyError([f"the results on {counts.idxmax()} come from different categories: they cannot be merged"])
    keys = keys.drop_duplicates([*CELL, "seed", "auroc"])
    if (repeated := keys.duplicated([*CELL, "seed"])).any():
        model, detector, dataset = keys.loc[repeated, CELL].iloc[0]
        raise StudyError([f"there are two different results for {detector} on {model} and {dataset}: keep one"])
    return merged.loc[keys.index].reset_index(drop=True)


def seeds_of(results: pd.DataFrame) -> pd.Series:
    """Returns each row's seed as text, which is empty where the table names none."""
    return results["seed"].fillna("").astype(str) if "seed" in results else pd.Series("", results.index)


def _check_splits(keys: pd.DataFrame, column: str, problem: str) -> None:
    """Lets a hash vary with the seed, as held-out and synthetic images do, if every two tables share one."""
    keys = keys.dropna(subset=column)
    for _, hashes in keys.groupby("seed")[column]:
        if hashes.nunique() > 1:
            raise StudyError([f"{problem}, {' and '.join(hashes.unique()[:2])}: they cannot be merged"])
    for first, second in combinations((set(hashes) for _, hashes in keys.groupby("table")[column]), 2):
        if not first & second:
            advice = "if only their seeds differ, run one study with all of them in `seeds`"
            raise StudyError([f"{problem}, {min(first)} and {min(second)}: they cannot be merged; {advice}"])


def record_beside(table: Path) -> dict[str, Any] | None:
    """Returns the study.json in the folder of `table`, or None if there is none that was written with this table."""
    path = table.with_name(RECORD)
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise StudyError([f"{path} is damaged: move it away for a report of the table alone ({error})"]) from error
    return record if record.get("results_sha256") == file_digest(table) else None


def file_digest(path: Path) -> str:
    return file_hash(path).hex()


def _cells(path: Path) -> pd.DataFrame:
    """Reads a table as text, with the known columns under their own names whatever their case and spacing."""
    try:
        text = read_text(path, MAX_TABLE_BYTES)
    except ValueError as error:
        raise StudyError([str(error)]) from error
    try:
        file = io.StringIO(text.lstrip("\r\n"), newline="")
        sep = csv.Sniffer().sniff(file.readline(_LONGEST_HEADER)).delimiter
        _check_rows_are_whole(path, text, sep)
        file.seek(0)
        table = pd.read_csv(
            file, sep=sep, engine="python", dtype=str, keep_default_na=False, skipinitialspace=sep != " "
        )
    except StudyError:
        raise
    except (ValueError, csv.Error) as error:
        raise StudyError([f"{path} is not a CSV table ({error}); {_HEADER_RULE}"]) from error
    # pandas takes surplus cells for R's row names, which would shift every column.
    if not isinstance(table.index, pd.RangeIndex) and (table.iloc[:, -1] == "").all():
        raise StudyError([f"the rows of {path} end in a separator that its first line lacks: add one there"])
    spellings = {"_".join(column.lower().split()): column for column in table.columns}
    absent = [name for name in COLUMNS if name not in table and name in spellings]
    return table.rename(columns={spellings[name]: name for name in absent}).fillna("").reset_index(drop=True)


def _check_rows_are_whole(path: Path, text: str, sep: str) -> None:
    """Refuses a last row that has no line ending, if it has fewer cells than any other or too few digits."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=sep, skipinitialspace=sep != " ")
    rows = (row for row in reader if "".join(row).strip())
    names = [name.strip().lower() for name in next(rows, [])]
    if "auroc" not in names:
        return  # the missing column is the better message
    while not names[-1]:
        names.pop()
    numbered = [(reader.line_num, row) for row in rows]
    if not numbered or numbered[-1][0] < reader.line_num or text.endswith(("\n", "\r")):
        return
    *earlier, (line, last) = numbered
    if len(last) < min([len(names), *(len(row) for _, row in earlier)]):
        found = f"line {line} of {path} ends after {len(last)} of {len(names)} cells, at {last[-1][-40:]!r}"
        raise StudyError([f"{found}: the file is cut short there. If the row is whole, end it with a line break"])
    name = names[: len(last)][-1]
    if (sep, name) == (",", "auroc") and len(last[-1]) == 1 and last[-1].isdigit():  # pasted cells come with tabs
        found = f"line {line} of {path} ends in an AUROC of {last[-1]}"
        raise StudyError([f"{found}: the file is cut short there. If the row is whole, end it with a line break"])
    if len(last) < len(names) or (names[-1] in METRICS and text[-1] in "0123456789."):
        doubt = "line %d of %s has no line ending: if the file was cut short, its %s is incomplete"
        logging.getLogger(__name__).warning(doubt, line, path, name)


def _read(path: Path) -> pd.DataFrame:
    table = _cells(path)
    if missing := [column for column in (*CELL, "category", "auroc") if column not in table]:
        raise StudyError([f"{path} has no column {', '.join(missing)}: it has {', '.join(table)}; {_HEADER_RULE}"])
    for column in table.columns.intersection(_NAMES):
        table[column] = table[column].map(lambda name: composed(original(name)).strip())
    for column in table.columns.intersection([*METRICS, *PIXEL_METRICS]):
        # A spreadsheet may write a decimal comma, or a percent sign.
        text = table[column].str.strip().str.removesuffix("%").str.strip().str.replace(",", ".").str.lower()
        text = text.replace(["", "na"], "nan")
        values = pd.to_numeric(text, errors="coerce")
        if (bad := ~values.between(0, 100) & (text != "nan")).any():
            row = bad.idxmax()
            raise StudyError([f"row {row + 1} of {path}: {column} must be a percentage, not {table[column][row]!r}"])
        table[column] = text.astype(float)  # exact, which to_numeric is not
    if "scores" in table:
        folder = path.absolute().parent
        table["scores"] = [str(folder / original(name)) if name.endswith(".npz") else name for name in table["scores"]]
    if "baseline" in table:
        table["baseline"] = table["baseline"].str.strip().str.lower().isin(["true", "1"])
    if table["auroc"].isna().all():
        raise StudyError([f"{path} has no results"])
    if table["auroc"].max() <= 1:
        raise StudyError([f"{path} has no AUROC above 1: its metrics must be in percent"])
    return table.dropna(subset="auroc")
