"""Hashes the files of trajkern and of other installed packages, for the keys of the cache."""

import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from trajkern.study.config.digests import digest, file_hash

_ROOT = Path(__file__).parents[2]
_NO_PART_IN_A_RESULT = (
    *("analysis", "auditing", "cli", "integrations", "monitor", "scorer", "tuning"),
    *("study/report", "study/statistics"),
)
_LARGE_LIBRARIES = {
    **{name: name for name in ("torch", "torchvision", "timm", "transformers", "datasets", "numpy", "scipy", "pandas")},
    **{"PIL": "pillow", "sklearn": "scikit-learn"},
}
"""These are known by their versions, as their files take long to hash."""


def _file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".so", ".pyd") and path.is_file())
    return {path.relative_to(folder).as_posix(): file_hash(path).hex() for path in files}


# They are read on import, so that a file that is edited later is not taken for the code that runs.
_FILES = _file_hashes(_ROOT)


def trajkern_key(only: str = "", without: Iterable[str] = ()) -> str:
    """Returns a hash of trajkern's files and compiled kernels, whose paths start with `only` but none of `without`."""
    left_out = tuple(without)
    return digest(
        {name: each for name, each in _FILES.items() if name.startswith(only) and not name.startswith(left_out)}
    )


@cache
def shared_key() -> str:
    """Returns a hash of the code that any result may depend on: the statistics, the kernels and the study itself."""
    return trajkern_key(without=("detectors/methods", *_NO_PART_IN_A_RESULT))


def is_installed(module: str) -> bool:
    """Returns whether the module belongs to Python, to trajkern, or to a package that an installer put in place."""
    package = module.partition(".")[0]
    if (
        package in ("trajkern", *_LARGE_LIBRARIES) and package != "datasets"
    ):  # many projects have their own of that name
        return True
    if (location := _location(package)) is None:
        return package in sys.stdlib_module_names
    in_python = package in sys.stdlib_module_names and location.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(location.parts)


@cache
def installed_key(package: str, with_versions: bool) -> str:
    """Returns what tells one state of an installed package from another. For trajkern, see `trajkern_key`."""
    if package in _LARGE_LIBRARIES:
        return version(_LARGE_LIBRARIES[package]) if with_versions else ""
    if package == "trajkern" or package in sys.stdlib_module_names or (location := _location(package)) is None:
        return ""
    return digest(_file_hashes(location) if location.is_dir() else file_hash(location).hex())


def _location(package: str) -> Path | None:
    """Returns the folder of a package, or the file of a single module, without importing it."""
    try:
        spec = None if package == "__main__" else find_spec(package)
    except (ImportError, ValueError):  # a module that was made in memory
        return None
    if spec is not None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec is not None and spec.has_location and spec.origin else None
