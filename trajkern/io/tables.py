"""Writes CSV files in which a spreadsheet cannot take a name for a formula."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from trajkern.io.atomic import replacing

# Where the decimal mark is a comma, a spreadsheet splits at semicolons and sees no quotes: a cell can start mid-name.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA = r"""(?=(?:[^\S\t\r\n]|["'])*[-=+@－＝＋＠])"""
_UNMARKED = re.compile(rf"^(?='*[\t\r])|{_CELL_START}{_FORMULA}")
_MARK = re.compile(rf"^'(?='*[\t\r])|{_CELL_START}'{_FORMULA}")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes `rows` as they come. If they raise, or the process is killed, an earlier file at `path` stays whole."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)


def original(cell: str) -> str:
    """Returns a text cell as it was before `write_csv` escaped it."""
    return _MARK.sub("", cell)


def _inert(cell: object) -> object:
    """Keeps a spreadsheet from running a file or class name as a formula. A path gets ./ before it, not a quote."""
    if isinstance(cell, Path):
        cell = os.path.join(os.curdir, cell) if _UNMARKED.match(str(cell)) else str(cell)
    if isinstance(cell, str) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return _UNMARKED.sub("'", cell)
    return cell
