"""Words paths for messages and pages."""

import os
from pathlib import Path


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
