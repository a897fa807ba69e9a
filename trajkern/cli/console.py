"""How a command reports trouble: one line on standard error, and an exit status."""

import sys
from enum import IntEnum

from tqdm.auto import tqdm

from trajkern.data import UnreadableImageError


class Status(IntEnum):
    OK = 0
    FAILED = 1  # argparse takes 2, for a wrong command line
    IMAGES_SKIPPED = 3
    INTERRUPTED = 130


def complain(message: object) -> None:
    """Goes through tqdm, so as not to tear a progress bar."""
    tqdm.write(f"trajkern: {message}", file=sys.stderr)


def report_failures(failures: list[dict[str, str]]) -> None:
    """Those of a study."""
    for failure in failures:
        complain("{detector} failed on {model}: {reason}".format_map(failure))


class SkippedImages:
    """Names each unreadable image as it is met, and remembers that there were some."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: UnreadableImageError) -> None:
        self.count += 1
        complain(error)

    def finish(self) -> Status:
        if not self.count:
            return Status.OK
        complain(f"unreadable images left out: {self.count}")
        return Status.IMAGES_SKIPPED
