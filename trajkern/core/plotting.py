"""Figures that need no display, and leave pyplot's global state alone."""

from typing import Any

from trajkern.core.optional import import_optional


def new_figure(width: float, height: float) -> Any:
    """A matplotlib `Figure` of that many inches."""
    return import_optional("matplotlib.figure", "matplotlib").Figure((width, height), layout="constrained")


def literal(text: object) -> str:
    """Keeps a user's name from being read as mathematics, and control characters out of an SVG."""
    return "".join(each for each in str(text) if each.isprintable() or each == "\n").replace("$", r"\$")
