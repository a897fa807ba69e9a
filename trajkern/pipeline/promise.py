"""Says in what sense the false-alarm rate holds, and how many calibration samples that takes."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trajkern.core.errors import CalibrationError


@dataclass(frozen=True)
class Promise:
    """By default the rate holds on average over fits and over classes. The attributes are `Scorer`'s arguments."""

    confidence: float | None = None
    per_class: bool = False

    @staticmethod
    def checked(confidence: Any, per_class: Any) -> "Promise":
        if confidence is not None and (not isinstance(confidence, Real) or not 0 < float(confidence) < 1):
            raise ValueError(f"confidence must be a fraction between 0 and 1, such as 0.9, or None, not {confidence!r}")
        if confidence is not None and confidence < 0.5:
            raise ValueError(
                f"confidence is the probability that the rate holds, so it must be at least 0.5: for a risk of "
                f"{float(confidence):g}, pass {1 - float(confidence):g}"
            )
        if not isinstance(per_class, bool | np.bool_):
            raise TypeError(f"per_class must be True or False, not {per_class!r}")
        return Promise(None if confidence is None else float(confidence), bool(per_class))

    def confidence_of_each(self, classes: int) -> float | None:
        """Returns what each class needs for all to hold at once. Their samples are independent, so it is a root."""
        if self.confidence is None or not self.per_class:
            return self.confidence
        return min(self.confidence ** (1 / max(classes, 1)), math.nextafter(1, 0))

    def samples_wanted(self, rate: float, classes: int) -> int:
        """Returns how many samples to set aside. Predictions do not divide them evenly, so classes get twice theirs."""
        needed = samples_needed(rate, self.confidence_of_each(classes))
        return 2 * max(classes, 1) * needed if self.per_class else needed

    def describe(self, rate: float) -> str:
        """Returns a phrase such as "a false-alarm rate of 5% with 90% confidence"."""
        each = " for each predicted class" if self.per_class else ""
        sure = "" if self.confidence is None else f" with {100 * self.confidence:.10g}% confidence"
        return f"a false-alarm rate of {100 * rate:g}%{each}{sure}"


ON_AVERAGE = Promise()


def p_values_of_ranks(ranks: ArrayLike, counts: ArrayLike, confidence: float | None) -> np.ndarray:
    """Returns the p-value of a score that ranks k-th, from 1, among itself and n calibration scores.

    The share of in-distribution inputs below the k-th lowest of n scores has the law Beta(k, n + 1 − k), or less
    where scores tie. The plain p-value is its mean. With `confidence` it is that quantile, if that is larger.
    """
    k, n = np.asarray(ranks, np.float64), np.asarray(counts, np.float64)
    if confidence is None:
        return k / (n + 1)
    from scipy.special import betaincinv  # it is slow to import, and most scorers never need it

    return np.where(k > n, 1, np.maximum(k / (n + 1), betaincinv(k, np.maximum(n + 1 - k, 1), confidence)))


def samples_needed(rate: float, confidence: float | None = None) -> int:
    """Returns the fewest calibration samples whose smallest p-value is within the rate."""
    count = max(1, math.floor(max(1 / rate, math.log1p(-(confidence or 0)) / math.log1p(-rate))) - 2)
    return next((n for n in range(count, count + 4) if p_values_of_ranks(1, n, confidence) <= rate), count + 4)


def check_sample_count(count: int, rate: float, advice: str, promise: Promise = ON_AVERAGE) -> None:
    if count < (needed := samples_needed(rate, promise.confidence)):
        raise CalibrationError(
            f"{promise.describe(rate)} needs at least {needed} calibration samples{' in each' * promise.per_class}, "
            f"but there are {count}: {advice}"
        )


def needed_in_each(counts: Collection[int], rate: float, promise: Promise) -> int:
    """Returns how many samples a class needs, given how many each class has. Classes without any do not count."""
    return samples_needed(rate, promise.confidence_of_each(sum(count > 0 for count in counts)))


def check_class_counts(counts: Collection[int], rate: float, advice: str, promise: Promise) -> None:
    """Refuses a calibration set with which the rate would hold for no class at all."""
    if max(counts) < (needed := needed_in_each(counts, rate, promise)):
        classes = sum(count > 0 for count in counts)
        raise CalibrationError(
            f"{promise.describe(rate)} needs at least {needed} calibration samples in each class, so "
            f"{needed * classes:,} or more for these {classes:,}, but there are {sum(counts):,}, and no class has "
            f"over {max(counts)}: {advice}"
        )
