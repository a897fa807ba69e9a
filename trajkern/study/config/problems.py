"""Collects the mistakes in a study, so that one run names them all."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from trajkern.core.errors import StudyError
from trajkern.study.config.user_code import describe_with_line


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
            self._found.append(f"{place}: {describe_with_line(error)}")
            self._first = self._first or error

    def advise(self, places: Collection[str], advice: str) -> None:
        """Adds `advice` to the last mistake at any of `places`, if there is one."""
        prefixes = tuple(f"{place}: " for place in places)
        if rows := [row for row, text in enumerate(self._found) if text.startswith(prefixes)]:
            self._found[rows[-1]] += f"\n{advice}"

    def check(self) -> None:
        """Raises a `StudyError` that lists the mistakes, if there are any."""
        if self._found:
            raise StudyError(self._found) from self._first
