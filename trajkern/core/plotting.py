"""Makes figures that need no display, and that leave pyplot's global state alone."""

from typing import Any

from trajkern.core.optional import import_optional


def new_figure(width: float, height: float) -> Any:
    """Returns an empty matplotlib `Figure` of the given size in inches."""
    return import_optional("matplotlib.figure", "matplotlib").Figure((width, height), layout="constrained")


def literal(text: object) -> str:
    """Escapes a user's text, so that matplotlib reads none as mathematics and an SVG gets no control character."""
    return "".join(each for each in str(text) if each.isprintable() or each == "\n").replace("$", r"\$")
