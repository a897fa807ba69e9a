"""Finds the detectors that cannot be told from the best, from the errors of their mean AUROCs.

An error is given as a factor: a matrix F with a column for each detector, such that FᵀF is their covariance.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

LEVEL = 0.05
NORMAL_QUANTILE = float(stats.norm.ppf(1 - LEVEL / 2))

_RESAMPLES = 3999


def placements(inside: np.ndarray, outside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the percentage of OOD that each ID score is above, and of ID that each OOD score is below.

    These are DeLong's placement values. The mean of either is the AUROC.
    """
    return _percent_below(inside, outside), 100 - _percent_below(outside, inside)


def image_error(samples: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Returns the error that comes from the draw of the test images.

    Args:
        samples: For each independent set of images, the (images, detectors) placements.
        weights: The share of the mean AUROC in which each set takes part.
    """
    blocks, unseen = [], 0.0
    for sample, weight in zip(samples, weights, strict=True):
        count = len(sample)
        blocks.append(_short_factor(sample - sample.mean(0)) * weight / np.sqrt(count * max(count - 1, 1)))
        # A sample may lack the rare images that a detector gets wrong, so half the variance of one is added.
        unseen += (100 * weight / count) ** 2 / 2
    return np.vstack([*blocks, np.sqrt(unseen) * np.eye(samples[0].shape[1])])


def seed_error(residuals: np.ndarray) -> np.ndarray:
    """Returns the error that comes from the seeds, from each one's (seeds, detectors) distance to the mean, or NaN.

    A deviation from few seeds is itself uncertain, and among many detectors some are far too small by chance. So each
    is widened by the ratio of Student's quantile to the normal, and raised to the median of those that are not zero.
    """
    counts = np.maximum((~np.isnan(residuals)).sum(0), 2)
    widening = stats.t.ppf(1 - LEVEL / 2, counts - 1) / NORMAL_QUANTILE
    deviations = widening * np.sqrt(np.nansum(residuals**2, 0) / (counts * (counts - 1)))
    if (varies := deviations > 1e-9).any():
        deviations[varies] = np.maximum(deviations[varies], np.median(deviations[varies]))
    return np.diag(deviations)


def resampled_p(means: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Returns each detector's p-value for being the best, as in the model confidence set with the range statistic.

    A resample gives each image a normal weight, the same for every detector. The sums are then normal with the
    covariance of `error`, so they are drawn directly, at a cost that does not grow with the images.
    """
    factor, spreads = _short_factor(error), _spreads(error)
    draws = np.random.default_rng(0).standard_normal((_RESAMPLES, len(factor))) @ factor
    order, leads = _eliminate(means, spreads)
    largest, steps = np.zeros(_RESAMPLES), np.ones(len(means))
    for step, worst, others in _from_the_best(order):
        largest = np.maximum(largest, (np.abs(draws[:, others] - draws[:, [worst]]) / spreads[worst, others]).max(1))
        steps[step] = (1 + (largest >= leads[step]).sum()) / (1 + _RESAMPLES)
    return np.maximum.accumulate(steps)[np.argsort(order)]


def bounded_p(means: np.ndarray, deviations: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Does as `resampled_p` by Bonferroni's bound, for errors beside `error` of which only `deviations` are known."""
    order, leads = _eliminate(means, np.hypot(deviations[:, None] + deviations, _spreads(error)))
    left = np.arange(len(means), 0, -1)
    steps = np.where(left > 1, np.minimum(left * (left - 1) * stats.norm.sf(leads), 1), 1)
    return np.maximum.accumulate(steps)[np.argsort(order)]


def _percent_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    order, others, result = np.argsort(values), np.sort(others), np.empty(len(values))
    ascending = values[order]  # several times quicker to look up
    result[order] = np.searchsorted(others, ascending, "left") + np.searchsorted(others, ascending, "right")
    return result * 50 / len(others)


def _short_factor(factor: np.ndarray) -> np.ndarray:
    """Returns a factor of the same covariance, with no more rows than columns."""
    return np.asarray(np.linalg.qr(factor, "r"))


def _spreads(error: np.ndarray) -> np.ndarray:
    """Returns the standard error of the difference of every two detectors. None is zero."""
    covariance = error.T @ error
    return np.sqrt(np.maximum(np.add.outer(covariance.diagonal(), covariance.diagonal()) - 2 * covariance, 1e-18))


def _eliminate(means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Takes out the most clearly beaten detector until none is left. Returns the order, and the lead over each."""
    behind, left = (means - means[:, None]) / spreads, list(range(len(means)))
    order, leads = [], []
    while left:
        largest = behind[np.ix_(left, left)].max(1)
        order.append(left.pop(largest.argmax()))
        leads.append(largest.max())
    return np.array(order), np.array(leads)


def _from_the_best(order: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    return ((step, order[step], order[step + 1 :]) for step in reversed(range(len(order) - 1)))
