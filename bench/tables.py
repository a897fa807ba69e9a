"""Markdown tables, and the cases behind them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from trajkern.io.tables import write_csv

Row = Mapping[str, Any]


def print_table(title: str, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Floats get one decimal."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for line in lines:
        print(f"| {' | '.join(f'{cell:.1f}' if isinstance(cell, float) else str(cell) for cell in line)} |", flush=True)


def select(rows: Iterable[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def mean(rows: Iterable[Row], field: str, **wanted: object) -> float:
    return fmean(row[field] for row in select(rows, **wanted))


def write_cases(path: Path, rows: Sequence[Row]) -> None:
    write_csv(path, list(rows[0]), ([row.get(name) for name in rows[0]] for row in rows))
