"""Collects the mistakes in a study, so that one run names them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from trajkern.core.errors import StudyError, describe


class Problems:
    """Collects errors instead of raising them, until `check` raises them together."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._first: Exception | None = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Catches an error in the block, and records it as a mistake at `place` in the study file."""
        try:
            yield
        except Exception as error:  # a factory or another library's data set may raise anything
            self._found.append(f"{place}: {describe(error)}")
            self._first = self._first or error

    def check(self) -> None:
        """Raises a `StudyError` that lists the mistakes, if there are any."""
        if self._found:
            raise StudyError(self._found) from self._first
