"""Measures how many calibration rows duplicate rows that the detector has learned."""

import math
from collections.abc import Iterable

from trajkern.core.activations import Activations
from trajkern.detectors import Detector
from trajkern.detectors.framework.learner import nearest_learned
from trajkern.splitting.duplicates import NOTABLE_SHARE
from trajkern.splitting.reference import Reference

_MAX_QUERIES = 1000
_FEWEST_COPIES = 2


def share_learned(detector: Detector, chunks: Iterable[Activations], count: int, learned: int) -> float:
    """Returns the share of `count` rows that duplicate one of the `learned` rows in the detector's bank.

    It is 0 if that is too small to matter, or if there is no bank to look in.
    """
    samples = [chunk[:: math.ceil(count / _MAX_QUERIES)] for chunk in chunks]
    if not samples or samples[0].features is None:
        return 0
    rows = Activations.concatenate(Activations(chunk.features, labels=chunk.labels) for chunk in samples)
    if (nearest := nearest_learned(detector, rows)) is None:
        return 0
    return notable_share(int(Reference([rows]).are_duplicates(rows, nearest, learned).sum()), len(rows))


def notable_share(copies: int, rows: int) -> float:
    return copies / rows if copies >= max(_FEWEST_COPIES, NOTABLE_SHARE * rows) else 0
