"""Lets errors call the data what the user called it: an argument's name in Python, and a path in a command."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

CALIBRATION_DATA = "the calibration data"
"""This is the role of what `Scorer.calibrate` is given. The other roles are "train" and "val"."""

_names: ContextVar[Mapping[str, object]] = ContextVar("data_names")


def data_name(role: str) -> str:
    """Returns what an error calls the data. A warning must not use it, since a saved scorer keeps its warnings."""
    return str(_names.get({}).get(role) or role)


@contextmanager
def naming_data(names: Mapping[str, object]) -> Iterator[None]:
    """Gives this thread's data a name for each role."""
    token = _names.set(names)
    try:
        yield
    finally:
        _names.reset(token)
