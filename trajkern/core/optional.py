"""Imports an optional package, or says how to install it."""

import importlib
from types import ModuleType


def import_optional(module: str, packages: str | None = None) -> ModuleType:
    """Imports `module`. If it is missing, the error says to install `packages`, or else the module's own name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; run: pip install {packages or module}", name=error.name
        ) from error
