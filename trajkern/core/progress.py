"""Shows the progress of a step that may take long."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1


def progress_bar(title: str, unit: str, wanted: bool, steps: Iterable[Any] | None = None) -> tqdm:
    """Returns a progress bar that appears only on a terminal, and only for work that takes over a second."""
    # Given an iterable, tqdm starts it twice, and with it a DataLoader's workers.
    once, total = (None, None) if steps is None else (iter(steps), length_hint(steps) or None)
    return tqdm(once, title, total, unit=unit, disable=None if wanted else True, delay=_DELAY_SECONDS, leave=False)


def stage_bar(title: str, total: int, unit: str, wanted: bool) -> tqdm:
    """Returns the bar of a stage in a long job. A log that is not a terminal gets one line, when the stage begins."""
    is_shown = wanted and total > 0
    if is_shown and not on_terminal():
        print(f"{title}: {total:,}{unit.removesuffix('s') if total == 1 else unit}", file=sys.stderr, flush=True)
    return tqdm(desc=title, total=total, unit=unit, disable=None if is_shown else True, leave=False, smoothing=0.02)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def transformers_bars_on_terminal(logging: Any) -> Iterator[None]:
    """Keeps the bars of transformers, whose `logging` module is given, out of a log meanwhile."""
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled() and not on_terminal():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield
