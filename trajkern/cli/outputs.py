"""Write a command's results, whole or not at all."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from trajkern.storage import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+")


def check_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before the long work, a path that cannot be written or that would replace one of `inputs`."""
    if path.exists():
        if not path.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device, and --out takes a file")
        if any(source and source.exists() and path.samefile(source) for source in inputs):
            raise ValueError(f"cannot write {path}: it is one of the inputs")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror} ({path.parent})") from error


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as they come. If they raise, or the process is killed, an earlier file at `path` is still whole."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(_inert, row) for row in rows)


def write_figure(path: Path, figure: Any) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png", dpi=130)


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a file or class name as a formula. A path stays a valid path."""
    if isinstance(cell, Path) and str(cell).startswith(_FORMULA_STARTS):
        return os.path.join(os.curdir, cell)
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
