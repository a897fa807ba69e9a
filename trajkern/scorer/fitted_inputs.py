"""Notices when the inputs that are scored are those that were fitted, whose scores are too good."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from trajkern.core.cautions import caution
from trajkern.core.errors import FittedInputWarning
from trajkern.detectors.statistics.bank import nearest_distances
from trajkern.pipeline.origins import ExplanationData

SAME = 1e-9
"""Up to this squared distance, two rows of unit length differ only by rounding."""
_FEWEST_ROWS, _SHARE = 16, 0.5
_PERIOD = 16
"""This many calls are watched at first, and then one in as many, since watching costs some tens of microseconds."""


class FittedInputCheck:
    """Warns once if most of a run of inputs are rows of the bank. It reads what a CPU's search has found anyway.

    Threads share it without a lock, since a lost count only delays the warning.
    """

    def __init__(self) -> None:
        self._rows = self._fitted = self._calls = 0
        self._has_warned = False

    def watching(self, device: torch.device) -> AbstractContextManager[None]:
        """Returns the context of one scoring call."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or device.type != "cpu" or self._has_warned:
            return nullcontext()
        self._calls += 1
        return self._counting() if self._calls <= _PERIOD or self._calls % _PERIOD == 0 else nullcontext()

    @contextmanager
    def _counting(self) -> Iterator[None]:
        found: list[torch.Tensor] = []
        token = nearest_distances.set(found)
        try:
            yield
        finally:
            nearest_distances.reset(token)
        rows = self._rows + sum(map(len, found))
        fitted = self._fitted + sum(int(np.count_nonzero(each.numpy() <= SAME)) for each in found)
        self._rows, self._fitted = (rows, fitted) if rows < _FEWEST_ROWS else (0, 0)
        if rows >= _FEWEST_ROWS and fitted >= _SHARE * rows:
            self.warn(f"{fitted} of the last {rows} inputs are")

    def warn(self, subject: str) -> None:
        """Gives the warning, and ends the watch."""
        self._has_warned = True
        caution(
            f"{subject} among those that the scorer was fitted on, or copies of them. Each is its own nearest "
            "neighbour, so it scores too well and strays are missed. To find what is unusual within a data set, use "
            "`trajkern audit`, or trajkern.audit in Python",
            FittedInputWarning,
        )


def fitted_names(evidence: ExplanationData | None) -> set[str]:
    """Returns the names of the bank's rows, which are absolute paths for a folder of images."""
    if evidence is None or "names" not in evidence.tensors:
        return set()
    return set(os.fsdecode(evidence.tensors["names"].numpy().tobytes()).split("\0")) - {""}
