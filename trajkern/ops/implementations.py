"""Finds an op's code for a back end.

Each op is a folder of `trajkern.ops`, with a module for each back end: `twin`, `cpu`, `cuda` and `fallback`. Each has a
`pack`, which takes the op's tensors and returns the function that computes it. Only `twin` is required.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def has_implementation(op: str, backend: str) -> bool:
    return find_spec(f"trajkern.ops.{op}.{backend}") is not None


def implementation(op: str, backend: str) -> Any:
    """Returns the module. It is imported on first use, as it may need an extension that was not built."""
    return import_module(f"trajkern.ops.{op}.{backend}")
