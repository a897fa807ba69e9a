"""Gathers what is wrong with a study, so that one run names it all."""

from collections.abc import Iterator
from contextlib import contextmanager

from trajkern.core.errors import StudyError, describe


class Problems:
    def __init__(self) -> None:
        self._found: list[str] = []
        self._first: Exception | None = None

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a factory or another library's data set may raise anything
            self._found.append(f"{place}: {describe(error)}")
            self._first = self._first or error

    def check(self) -> None:
        if self._found:
            raise StudyError(self._found) from self._first
