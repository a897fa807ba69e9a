"""Measures how well scores separate in-distribution (ID) from out-of-distribution (OOD) samples."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from trajkern.core.tensors import as_array

Values = ArrayLike | torch.Tensor
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Metrics:
    """Holds the results of `evaluate`, each as a fraction between 0 and 1.

    Attributes:
        auroc: The probability that an ID score is above an OOD score, with a tie counting half.
        fpr95: The share of OOD that is accepted when 95% of ID is, as most papers report it.
        fpr95_ood_positive: The share of ID that is rejected when 95% of OOD is, as OpenOOD and pytorch-ood report it.
        aupr_in: The trapezoid area under the precision-recall curve, with ID as the positive class.
        aupr_out: The same area with OOD as the positive class.
    """

    auroc: float
    fpr95: float
    fpr95_ood_positive: float
    aupr_in: float
    aupr_out: float


def evaluate(id_scores: Values, ood_scores: Values) -> Metrics:
    """Measures how well two sets of scores are separated. Only the order of the scores matters.

    Args:
        id_scores: The (N,) scores of ID samples, as a tensor, an array or a list. They should be the higher ones.
        ood_scores: The (M,) scores of OOD samples.

    Returns:
        The AUROC, and the FPR95 and AUPR with either set as the positive class.

    Raises:
        ValueError: A set is empty, is not one-dimensional, or holds a NaN.

    Examples:
        >>> result = evaluate([0.9, 0.8, 0.3], [0.4, 0.1])
        >>> round(result.auroc, 3), result.fpr95
        (0.833, 0.5)
    """
    inside, outside = _sorted(id_scores, "ID"), _sorted(ood_scores, "OOD")
    flipped = -outside[::-1], -inside[::-1]
    return Metrics(
        auroc=_auroc(inside, outside),
        fpr95=_fpr95(inside, outside),
        fpr95_ood_positive=_fpr95(*flipped),
        aupr_in=_aupr(inside, outside),
        aupr_out=_aupr(*flipped),
    )


def auroc(id_scores: Values, ood_scores: Values) -> float:
    """Computes the area under the ROC curve alone, which is quicker than `evaluate`.

    Args:
        id_scores: The (N,) scores of ID samples, which should be the higher ones.
        ood_scores: The (M,) scores of OOD samples.

    Returns:
        The probability that an ID score is above an OOD score, with a tie counting half.

    Raises:
        ValueError: A set is empty, is not one-dimensional, or holds a NaN.

    Examples:
        >>> auroc([3, 2], [2, 1])
        0.875
    """
    return _auroc(_sorted(id_scores, "ID"), _sorted(ood_scores, "OOD"))


def bootstrap(id_scores: Values, ood_scores: Values, resamples: int = 500, seed: int = 0) -> dict[str, Bounds]:
    """Estimates the uncertainty of the AUROC and the FPR95, by drawing both sets again with replacement.

    Args:
        id_scores: The (N,) scores of ID samples, which should be the higher ones.
        ood_scores: The (M,) scores of OOD samples.
        resamples: How many times the sets are drawn.
        seed: The seed of the draws.

    Returns:
        The 95% percentile intervals, each as (low, high), under the keys "auroc" and "fpr95".

    Raises:
        ValueError: `resamples` is below 1, or a set is empty, is not one-dimensional or holds a NaN.
    """
    if resamples < 1:
        raise ValueError(f"resamples must be at least 1, not {resamples}")
    sets, random, results = (_sorted(id_scores, "ID"), _sorted(ood_scores, "OOD")), np.random.default_rng(seed), []
    for _ in range(resamples):
        # Repeating each score keeps the order, so nothing is sorted again.
        drawn = [
            each.repeat(np.bincount(random.integers(len(each), size=len(each)), minlength=len(each))) for each in sets
        ]
        results.append((_auroc(*drawn), _fpr95(*drawn)))
    lows, highs = np.quantile(results, [0.025, 0.975], axis=0).tolist()
    return dict(zip(("auroc", "fpr95"), zip(lows, highs, strict=True), strict=True))


def calibration_error(confidences: Values, correct: Values, bins: int = 15) -> float:
    """Computes the expected calibration error (ECE) of a classifier.

    Args:
        confidences: The (N,) probabilities that it gave to its predicted classes.
        correct: Whether each prediction was right, as (N,) booleans or as ones and zeros.
        bins: The number of bins of equal width. The last one includes a confidence of 1.

    Returns:
        The gap between confidence and accuracy in each sample's bin, averaged over the samples.

    Raises:
        ValueError: The inputs are empty or not both of shape (N,), or a confidence is outside 0 to 1.

    Examples:
        >>> calibration_error([0.75, 0.75], [True, False])
        0.25
    """
    confidences, correct = as_array(confidences, float64=True), as_array(correct, float64=True)
    if confidences.ndim != 1 or confidences.shape != correct.shape or not len(correct):
        raise ValueError(
            f"confidences and correct must both have shape (N,), not {confidences.shape} and {correct.shape}"
        )
    if not ((confidences >= 0) & (confidences <= 1)).all():
        raise ValueError("confidences must be probabilities, from 0 to 1")
    return float(np.abs(np.histogram(confidences, bins, (0, 1), weights=correct - confidences)[0]).sum() / len(correct))


def pixel_auroc(heat_maps: Values, masks: Values) -> float:
    """Computes the AUROC of heat maps, over the pixels of all the images together.

    Args:
        heat_maps: The (N, H, W) maps, which should be higher on defects.
        masks: The (N, H, W) true masks, which are nonzero on defects. Those of good images are all zero.

    Returns:
        The probability that a defective pixel is hotter than a good one, with a tie counting half.

    Raises:
        ValueError: The shapes differ or are not (N, H, W), a map holds a NaN, or the masks mark no pixel or all.

    Examples:
        >>> pixel_auroc([[[0.1, 0.5], [0.4, 0.9]]], [[[0, 0], [1, 1]]])
        0.75
    """
    heat, is_defect = _checked_maps(heat_maps, masks)
    return _auroc(np.sort(heat[is_defect]), np.sort(heat[~is_defect]))


def aupro(heat_maps: Values, masks: Values, limit: float = 0.3) -> float:
    """Computes the area under the per-region overlap curve (AUPRO), in which a small defect counts as a large one does.

    At a threshold, the overlap is the share of a defect that is marked, averaged over the 8-connected defects.

    Args:
        heat_maps: The (N, H, W) maps, which should be higher on defects.
        masks: The (N, H, W) true masks, which are nonzero on defects. Those of good images are all zero.
        limit: The share of good pixels marked, up to which the curve is integrated.

    Returns:
        The area, divided by `limit`.

    Raises:
        ValueError: The shapes differ or are not (N, H, W), a map holds a NaN, the masks mark no pixel or all, or
            `limit` is not above 0 and at most 1.

    Examples:
        >>> aupro([[[0.9, 0.9, 0.5, 0.1]]], [[[1, 1, 0, 1]]])
        0.5
    """
    from scipy.ndimage import label  # slow to import

    if not 0 < limit <= 1:
        raise ValueError(f"limit must be above 0 and at most 1, not {limit!r}")
    heat, is_defect = _checked_maps(heat_maps, masks)
    within_an_image = np.pad(np.ones((1, 3, 3), bool), ((1, 1), (0, 0), (0, 0)))
    regions = label(is_defect, within_an_image)[0][is_defect] - 1
    good, defective = np.sort(heat[~is_defect]), heat[is_defect]
    # A pixel is marked from one false-positive rate on. Where it ties with good ones, that is spread up to a second.
    first, last = (1 - np.searchsorted(good, defective, side) / len(good) for side in ("right", "left"))
    ramp = np.minimum(last, limit) - np.minimum(first, limit)
    areas = np.maximum(limit - last, 0) + ramp**2 / (2 * np.where(last > first, last - first, 1))
    return float((np.bincount(regions, areas) / np.bincount(regions)).mean() / limit)


def _checked_maps(heat_maps: Values, masks: Values) -> tuple[np.ndarray, np.ndarray]:
    heat, is_defect = as_array(heat_maps), as_array(masks) != 0
    if heat.ndim != 3 or heat.shape != is_defect.shape:
        raise ValueError(f"heat_maps and masks must both have shape (N, H, W), not {heat.shape} and {is_defect.shape}")
    if np.isnan(heat).any():
        raise ValueError(f"heat map {np.isnan(heat).any((1, 2)).argmax()} has a NaN")
    if is_defect.all() or not is_defect.any():
        raise ValueError("the masks must mark some pixels as defective, and leave some as good")
    return heat, is_defect


def _auroc(inside: np.ndarray, outside: np.ndarray) -> float:
    half_wins = np.searchsorted(outside, inside, "left") + np.searchsorted(outside, inside, "right")
    return int(half_wins.sum()) / (2 * len(inside) * len(outside))


def _sorted(scores: Values, name: str) -> np.ndarray:
    values = as_array(scores, float64=True)
    if values.size == 0:
        raise ValueError(f"there are no {name} scores")
    if values.ndim != 1:
        raise ValueError(f"the {name} scores must have shape (N,), not {values.shape}")
    if np.isnan(values).any():
        raise ValueError(f"{name} score {np.isnan(values).argmax()} is NaN")
    return np.sort(values)


def _count_at_least(ascending: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ascending) - np.searchsorted(ascending, thresholds, "left")


def _fpr95(positives: np.ndarray, negatives: np.ndarray) -> float:
    threshold = positives[len(positives) // 20]  # the ⌈0.95·n⌉-th largest, in exact arithmetic
    return int(_count_at_least(negatives, threshold)) / len(negatives)


def _aupr(positives: np.ndarray, negatives: np.ndarray) -> float:
    thresholds = np.union1d(positives, negatives)[::-1]
    hits = _count_at_least(positives, thresholds)
    precision = np.r_[1.0, hits / (hits + _count_at_least(negatives, thresholds))]
    return float(np.diff(hits, prepend=0) @ (precision[1:] + precision[:-1]) / (2 * len(positives)))
