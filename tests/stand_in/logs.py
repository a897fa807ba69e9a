"""Collects events for the `with` blocks that are listening, in any thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Event = TypeVar("Event")


class Logs(Generic[Event]):
    def __init__(self) -> None:
        self._open: dict[object, list[Event]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    @contextmanager
    def listen(self) -> Iterator[list[Event]]:
        key = object()
        self._open[key] = []
        try:
            yield self._open[key]
        finally:
            del self._open[key]

    def add(self, event: Event) -> None:
        for log in self._open.values():
            log.append(event)
