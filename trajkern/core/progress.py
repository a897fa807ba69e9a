"""Shows the progress of a step that may take long."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 1


def progress_bar(title: str, unit: str, wanted: bool, steps: Iterable[Any] | None = None) -> tqdm:
    """Returns a progress bar that appears only on a terminal, and only for work that takes over a second."""
    return tqdm(steps, desc=title, unit=unit, disable=None if wanted else True, delay=_DELAY_SECONDS, leave=False)
