"""Warns of what may make a fit untrustworthy, and lets the fitted object keep those warnings."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trajkern.core.errors import CalibrationWarning, SmallDataWarning

_collected: ContextVar[list[str] | None] = ContextVar("cautions", default=None)


CALIBRATE, PARTIAL_FIT = "calibrate", "partial_fit"
_UNTIL: dict[type[Warning], tuple[str, ...]] = {CalibrationWarning: (CALIBRATE,), SmallDataWarning: (PARTIAL_FIT,)}
"""A new calibration set ends what was said of the old one, and an update judges the amount of data afresh."""


class Caution(str):
    """This is a kept message. `until` names the methods of `Scorer` after which it no longer applies."""

    until: tuple[str, ...] = ()

    @staticmethod
    def of(message: str, until: Iterable[str]) -> "Caution":
        kept = Caution(message)
        kept.until = tuple(until)
        return kept


def joined_cautions(*lists: Iterable[str]) -> list[str]:
    """Joins lists of messages. Of those that differ only in their figures, the last list's are kept."""
    joined: list[str] = []
    for messages in map(list, lists):
        wordings = {_wording(message) for message in messages}
        joined = [message for message in joined if _wording(message) not in wordings] + messages
    return joined


def _wording(message: str) -> str:
    return re.sub(r"\d[\d.,]*", "", message)


def caution(message: str, category: type[Warning] = UserWarning, until: Iterable[str] | None = None) -> None:
    """Warns at the user's own line. During a scorer's fit, the message is also kept for `print(scorer)` and the file.

    `until` is that of a `Caution`, and by default follows from the category.
    """
    if (collected := _collected.get()) is not None and message not in collected:
        collected.append(Caution.of(message, _UNTIL.get(category, ()) if until is None else until))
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
