"""Loads the function or class that a study names as FILE.py:NAME or MODULE:NAME."""

import importlib
import logging
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trajkern.core.errors import describe, hint
from trajkern.detectors.framework.component_base import KINDS
from trajkern.detectors.framework.registry import _DETECTORS
from trajkern.study.config.digests import file_hash
from trajkern.study.config.installed_code import is_installed

_RUN_NAME = "<run_path>"

_imported: dict[str, tuple[Path, bytes]] = {}
"""These are the user's modules that a study was the first to import, each with its file and that file's hash."""
_added_folders: set[str] = set()
"""These are the folders that a study has added to `sys.path`."""


@contextmanager
def named_code(given: str, folder: Path) -> Iterator[Callable[..., Any]]:
    """Yields what `given` names. A file is run afresh, and the detectors that it registers exist only in the block."""
    where, _, name = given.rpartition(":")
    if not where:
        raise ValueError(f"a factory is FILE.py:FUNCTION or MODULE:FUNCTION, not {given!r}")
    if not where.endswith(".py"):
        yield _found(name, vars(importlib.import_module(where)), where)
        return
    path = (folder / where).absolute()
    _import_from(path.parent)
    with _own_registry(path), noting_imports():
        yield _found(name, runpy.run_path(str(path), run_name=_RUN_NAME), where)


def describe_with_line(error: Exception) -> str:
    """Words an error, and names the last line of the user's own code that it passed through, if there is one."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.msg} ({Path(error.filename).name}, line {error.lineno})"
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in (_RUN_NAME, *_imported)
    ]
    return describe(error) + "".join(places[-1:])


def _found(name: str, names: dict[str, Any], where: str) -> Callable[..., Any]:
    modules = {getattr(each, "__module__", None) for each in names.values() if isinstance(each, type)}
    names = {key: each for key, each in _DETECTORS.items() if each.__module__ in modules} | names
    if not callable(found := names.get(name)):
        functions = [key for key, each in names.items() if callable(each)]
        raise ValueError(f"{where} has no class or function {name!r}; {hint(name, functions)}")
    return found


@contextmanager
def _own_registry(path: Path) -> Iterator[None]:
    """Lets the file at `path` register its names again, even if this program has imported it."""

    def is_from_file(kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return kind.__module__ == _RUN_NAME or bool(file and Path(file).resolve() == path.resolve())

    earlier = _unregister(is_from_file)
    try:
        yield
    finally:
        _unregister(lambda kind: kind.__module__ == _RUN_NAME)
        for table, entries in zip((KINDS, _DETECTORS), earlier, strict=True):
            table.update(entries)


def _unregister(chosen: Callable[[type], bool]) -> list[dict[str, Any]]:
    """Removes the chosen classes from the kinds and from the detectors, and returns what each of the two lost."""
    return [{name: table.pop(name) for name in list(table) if chosen(table[name])} for table in (KINDS, _DETECTORS)]


@contextmanager
def noting_imports() -> Iterator[None]:
    """Remembers the user's modules that the block imports, so that an edit to one is noticed by the next run."""
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would miss an edit of the same length within the same second
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        for name in set(sys.modules) - before:
            path = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            if path.suffix == ".py" and path.is_file() and not is_installed(name):
                _imported[name] = path, file_hash(path)


def _import_from(folder: Path) -> None:
    """Lets a file import the modules beside it as they are now, and not an earlier version or another folder's."""
    if str(folder) in _added_folders or str(folder) not in sys.path:
        _added_folders.add(str(folder))
        others = [each for each in sys.path if each in _added_folders and each != str(folder)]
        sys.path[:] = [*(each for each in sys.path if each not in _added_folders), str(folder), *others]
    importlib.invalidate_caches()
    edited = not all(path.is_file() and file_hash(path) == hashed for path, hashed in _imported.values())
    namesakes = {
        path: own
        for name, (path, _) in _imported.items()
        if (own := _module_file(folder, name)) and own.resolve() != path.resolve()
    }
    for other, own in namesakes.items():
        if other.is_file() and file_hash(other) != file_hash(own):
            doubt = (
                "%s and %s have one name: an import inside a function gets the later, so rename one if both are used"
            )
            logging.getLogger("trajkern").warning(doubt, other, own)
    if edited or namesakes:
        _unregister(lambda kind: kind.__module__ in _imported)
        while _imported:
            sys.modules.pop(_imported.popitem()[0], None)


def _module_file(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)
