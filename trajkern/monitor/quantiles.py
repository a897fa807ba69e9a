"""Counts a stream's scores below a few quantiles of the calibration scores, which never move."""

import hashlib

import numpy as np

LEVELS = np.array([0.005, 0.05, 0.2, 0.5])

_SPREAD_TOLERANCE = 1e-3
"""This share of the scores' spread is far above a float32 model's rounding, and raises a p-value by about 0.001."""


class Quantiles:
    """These are the calibration set's scores at `LEVELS`.

    Attributes:
        scores: All the calibration scores, in ascending order.
        fingerprint: A hash of them, which tells scorers and calibrations apart.
    """

    def __init__(self, scores: np.ndarray) -> None:
        self.scores = np.sort(scores)
        self.fingerprint = hashlib.sha256(self.scores.astype("<f8").tobytes()).hexdigest()
        count = len(scores)
        low, middle, high = self.scores[[count // 10, count // 2, count * 9 // 10]]
        self._tolerance = float(_SPREAD_TOLERANCE * (high - low) + 4 * float(np.finfo(np.float32).eps) * abs(middle))
        step = min(count - 1, count // 100 + 2)
        self._next_percentile = np.r_[self.scores[step:], np.full(step + 1, np.finfo(float).max)]
        self._ranks = np.maximum(1, (LEVELS * (count + 1)).astype(int))
        self._cuts = self.scores[self._ranks - 1]

    def rounded_up(self, scores: np.ndarray) -> np.ndarray:
        """Returns the highest score that each input might have had in a batch of another size.

        It is at most a tenth of the way to the next percentile, or scores that crowd, as a softmax's do near 1, would
        all count as one. A repeated input keeps its room, because a fit lowers the calibration scores of its copies.
        """
        above = self._next_percentile[self.scores.searchsorted(scores, "right")]
        return np.maximum(scores, np.minimum(0.9 * scores + 0.1 * above, scores + self._tolerance))

    def bins(self, scores: np.ndarray) -> np.ndarray:
        """Returns the index of the first quantile that each score is below, or their number if it is below none."""
        return self._cuts.searchsorted(scores, "right")

    def upper_bounds(self, risk: float) -> np.ndarray:
        """Returns bounds on the share of ID scores below each quantile, which all hold but with probability `risk`."""
        from scipy.special import betaincinv

        # The share below the j-th lowest of n is at most Beta(j, n + 1 − j), with or without ties.
        return 1 - betaincinv(len(self.scores) + 1 - self._ranks, self._ranks, risk / len(LEVELS))

    def ood_share(self, counts: np.ndarray) -> float:
        """Estimates the share of OOD inputs from the number of scores in each bin.

        This is Storey's estimate at the quantile where it stands highest after two standard errors are taken off. A low
        quantile is precise, but misses OOD inputs that score above it.
        """
        total, size = counts.sum(), len(self.scores) + 1
        expected = (self.scores.searchsorted(self._cuts) + 1) / size
        estimates = (counts.cumsum()[:-1] / total - expected) / (1 - expected)
        errors = np.sqrt(expected / (1 - expected) * (1 / total + 1 / size))
        return max(0.0, float(estimates[(estimates - 2 * errors).argmax()]))
