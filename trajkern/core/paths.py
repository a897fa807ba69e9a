"""Words paths for messages and pages."""

import os
from pathlib import Path

from trajkern.core.spelling import closest


def shown_path(name: str) -> str:
    """Returns a path without the folders above the data, which should not travel with a page that is shared.

    An absolute path starts at the working directory if it lies there, and otherwise keeps only its last folder.
    """
    path = Path(name)
    if not path.is_absolute():
        return name
    here = Path.cwd()
    if here != here.parent and path.is_relative_to(here):
        return str(path.relative_to(here))
    return os.path.join("...", *path.parts[1:][-2:])


def path_hint(path: str | os.PathLike[str]) -> str:
    """Returns "; did you mean ...?" if a missing path is a slip away from one that exists, and otherwise ""."""
    found = Path()
    for part in Path(path).parts:
        meant = part if os.path.lexists(found / part) else _closest_entry(found, Path(part))
        if meant is None:
            return ""
        found /= meant
    return "" if found == Path(path) else f"; did you mean '{found}'?"


def _closest_entry(folder: Path, typed: Path) -> str | None:
    """Compares stems and suffixes apart, since a long suffix would make any two names alike."""
    try:
        entries = [Path(name) for name in sorted(os.listdir(folder))]
    except (OSError, ValueError):
        return None
    namesakes = {entry.suffix: entry.name for entry in entries if entry.stem == typed.stem}
    if (suffix := closest(typed.suffix, namesakes)) is not None:
        return namesakes[suffix]
    of_its_kind = {entry.stem: entry.name for entry in entries if entry.suffix.lower() == typed.suffix.lower()}
    if (stem := closest(typed.stem, of_its_kind)) is not None:
        return of_its_kind[stem]
    return next(iter(namesakes.values())) if len(namesakes) == 1 else None
