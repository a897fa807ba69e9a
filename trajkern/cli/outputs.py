"""Checks where a command will write, and writes its figures whole or not at all."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from trajkern.core.paths import path_hint
from trajkern.io.atomic import replacing


def check_output(path: Path, inputs: Iterable[Path | None] = (), option: str = "--out") -> None:
    """Refuses, before the long work, a path that cannot be written or that would replace one of `inputs`."""
    if path.exists():
        if not path.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device, and {option} takes a file")
        if any(source and source.exists() and path.samefile(source) for source in inputs):
            raise ValueError(f"cannot write {path}: it is one of the inputs")
    if not path.resolve().parent.exists():
        advice = path_hint(path.parent) or ", so make it first"
        raise OSError(f"cannot write {path}: there is no folder {path.parent}{advice}")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror} ({path.parent})") from error


def write_figure(path: Path, figure: Any) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png", dpi=130)
