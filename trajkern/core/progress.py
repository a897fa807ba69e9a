"""Shows the progress of a step that may take long."""

from collections.abc import Iterable
from operator import length_hint
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1


def progress_bar(title: str, unit: str, wanted: bool, steps: Iterable[Any] | None = None) -> tqdm:
    """Returns a progress bar that appears only on a terminal, and only for work that takes over a second."""
    # Given an iterable, tqdm starts it twice, and with it a DataLoader's workers.
    once, total = (None, None) if steps is None else (iter(steps), length_hint(steps) or None)
    return tqdm(once, title, total, unit=unit, disable=None if wanted else True, delay=_DELAY_SECONDS, leave=False)
