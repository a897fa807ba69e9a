"""What the benchmarks measured, as Markdown for a reader and as JSON for the next process of the same run."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "trajkern"


def duration(time: float) -> str:
    return f"{time * 1e6:.3g} µs" if time < 0.9995e-3 else f"{time * 1e3:.3g} ms" if time < 0.9995 else f"{time:.3g} s"


@dataclass
class Results:
    heading: list[str] = field(default_factory=list)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    """The time of one call, by work and contender."""
    details: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    """Further cells beside our times, by column, work and contender."""
    tables: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    """The cells of the other tables, by title, row and column."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_text(encoding="utf-8"))) if path.exists() else cls()

    def add_time(self, work: str, contender: str, seconds: float) -> None:
        self.seconds.setdefault(work, {})[contender] = seconds

    def add_detail(self, column: str, work: str, contender: str, text: str) -> None:
        self.details.setdefault(column, {}).setdefault(work, {})[contender] = text

    def add_row(self, title: str, cells: dict[str, str], key: str | None = None) -> None:
        """Replaces the table's earlier row with the same key, which by default is the first cell."""
        self.tables.setdefault(title, {})[key or next(iter(cells.values()))] = cells

    def save(self, json_path: Path | None, markdown_path: Path | None) -> None:
        """Replaces each file in one step, so that a run which is killed leaves whole files."""
        for path, text in ((json_path, json.dumps(asdict(self), indent=1)), (markdown_path, self.markdown())):
            if path:
                draft = path.with_name(f"{path.name}.part")
                draft.write_text(text, encoding="utf-8")
                draft.replace(path)

    def markdown(self) -> str:
        sections = [self.heading, self._comparison() if self.seconds else []]
        for title, rows in self.tables.items():
            header = list(next(iter(rows.values())))
            sections.append([f"## {title}", "", *_table(header, (list(row.values()) for row in rows.values()))])
        sections.append([f"- {line}" for line in self.notes])
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def _comparison(self) -> list[str]:
        rows = []
        for work, times in self.seconds.items():
            peers = sorted((time, name) for name, time in times.items() if not name.startswith(OURS))
            fastest, *others = [f"{name} {duration(time)}" for time, name in peers] or [""]
            for place, name in enumerate([name for name in times if name.startswith(OURS)] or [OURS]):
                label = f"{'the same' if place else work}{',' * (name != OURS)}{name.removeprefix(OURS)}"
                time = duration(times[name]) if name in times else "not timed"
                ratio = f"{peers[0][0] / times[name]:.2f}×" if peers and name in times else ""
                details = [cells.get(work, {}).get(name, "") for cells in self.details.values()]
                rows.append([label, time, fastest, ratio, *details, "" if place else "; ".join(others)])
        return _table(["Work", OURS, "Fastest peer", "Ratio", *self.details, "Other peers"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return [first, "|---" * len(header) + "|", *rest]
