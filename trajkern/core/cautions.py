"""Warns of what may make a fit untrustworthy, and lets the fitted object keep those warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("cautions", default=None)


def caution(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the user's own line. During `Scorer.fit`, the message is also kept for `print(scorer)` and the file."""
    if (collected := _collected.get()) is not None and message not in collected:
        collected.append(message)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("trajkern", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def collecting_cautions() -> Iterator[list[str]]:
    """Yields a list that receives this thread's cautions, whatever the warning filters are."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
