"""CSV files in which a name stays a name."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from trajkern.storage import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as they come. If they raise, or the process is killed, an earlier file at `path` is still whole."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(_inert, row) for row in rows)


def original(cell: str) -> str:
    """A text cell as it was before `write_csv` made it inert."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a file or class name as a formula. A path stays a valid path."""
    if isinstance(cell, Path) and str(cell).startswith(_FORMULA_STARTS):
        return os.path.join(os.curdir, cell)
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
