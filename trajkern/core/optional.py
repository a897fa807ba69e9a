"""Import an optional package, or say how to install it."""

import importlib
from types import ModuleType


def import_optional(module: str, packages: str | None = None) -> ModuleType:
    """Import `module`. `packages` is what to install for it, where that is not its own name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; run: pip install {packages or module}", name=error.name
        ) from error
