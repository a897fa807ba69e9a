"""Checks that the splits of a study share no images, and that the ID splits have the same labels."""

from itertools import combinations

import numpy as np

from trajkern.core.errors import StudyError
from trajkern.core.labels import sorted_labels
from trajkern.study.config.splits import Splits

_MOST_OVERLAP = 0.02
"""Public data sets hold a few duplicates. More than this share of the smaller set is a mistake in the study."""


def check_splits(splits: Splits) -> list[str]:
    """Returns warnings about small flaws of the splits, and raises `StudyError` for large ones."""
    problems, doubts = [], []
    if len(splits.val.images) < 2:
        problems.append("ID val needs two images or more: give id.val, or more images for each class of id.train")
    for first, second in combinations(splits.all, 2):
        if not first.category and (shared := len(np.intersect1d(first.digests, second.digests))):
            text = f"{first.name} and {second.name} share {shared} images"
            if shared > max(1, _MOST_OVERLAP * min(len(first.digests), len(second.digests))):
                problems.append(f"{text}: keep them apart")
            else:
                doubts.append(text)
    known = set(splits.train.images.labels or ())
    for split in (splits.val, splits.test) if known else ():
        labels = set(split.images.labels or ())
        if unknown := sorted_labels(labels - known):
            text = f"{len(unknown)} of {split.name}'s {len(labels)} labels are not ID train's, such as {unknown[0]!r}"
            (doubts if labels & known else problems).append(text)
    if problems:
        raise StudyError(problems)
    return doubts
