"""Shows a command's problems as single lines on standard error, and escapes all that it prints."""

import logging
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import Any, TextIO

from tqdm.auto import tqdm

from trajkern.core.errors import plain_text
from trajkern.data import UnreadableImageError


class Status(IntEnum):
    """Lists the exit statuses."""

    OK = 0
    FAILED = 1  # argparse takes 2, for a wrong command line
    IMAGES_SKIPPED = 3
    INTERRUPTED = 130


def print_notice(message: object) -> None:
    """Prints one line on standard error. It goes through tqdm, so that it does not break up a progress bar."""
    tqdm.write(_plain(f"trajkern: {message}", sys.stderr), file=sys.stderr)


@contextmanager
def plain_output() -> Iterator[None]:
    """Escapes whatever is printed or logged meanwhile, so that it cannot control the terminal or fail to encode."""
    log, handler = logging.getLogger("trajkern"), _NoticeHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        with redirect_stdout(sys.stdout and _PlainStream(sys.stdout)):
            yield
    finally:
        log.removeHandler(handler)


def print_classes(title: str, classes: Sequence[object]) -> None:
    print(textwrap.shorten(f"{title} ({len(classes)}): {', '.join(map(str, classes))}", 100, placeholder=" ..."))


def report_failures(failures: list[dict[str, str]]) -> None:
    """Prints a line for each detector that failed in a study."""
    for failure in failures:
        print_notice("{detector} failed on {model}: {reason}".format_map(failure))


class SkippedImages:
    """Names each unreadable image as it is met, and remembers that there were some."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: UnreadableImageError) -> None:
        self.count += 1
        print_notice(error)

    def finish(self) -> Status:
        if not self.count:
            return Status.OK
        print_notice(f"unreadable images left out: {self.count}")
        return Status.IMAGES_SKIPPED


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_notice(self.format(record))


class _PlainStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(_plain(text, self._stream))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _plain(text: str, stream: TextIO) -> str:
    return plain_text(text, getattr(stream, "encoding", None) or "utf-8")
