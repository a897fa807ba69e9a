"""How well scores separate in-distribution (ID) from out-of-distribution (OOD) samples."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from trajkern.core.tensors import as_array

Values = ArrayLike | torch.Tensor
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Metrics:
    """Fractions between 0 and 1."""

    auroc: float
    """P(ID score > OOD score), with a tie counting half."""
    fpr95: float
    """The share of OOD accepted when 95% of ID is, as in most papers."""
    fpr95_ood_positive: float
    """The share of ID rejected when 95% of OOD is, as in OpenOOD and pytorch-ood."""
    aupr_in: float
    """The trapezoid area under the precision-recall curve, with ID as the positive class."""
    aupr_out: float
    """The same with OOD as the positive class."""


def evaluate(id_scores: Values, ood_scores: Values) -> Metrics:
    """Compare two sets of scores, which are higher for ID. Only their order matters."""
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
    """That field of `evaluate`, without the work for the others."""
    return _auroc(_sorted(id_scores, "ID"), _sorted(ood_scores, "OOD"))


def bootstrap(id_scores: Values, ood_scores: Values, resamples: int = 500, seed: int = 0) -> dict[str, Bounds]:
    """The 95% percentile intervals of `auroc` and `fpr95`, when both sets are drawn again with replacement."""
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
    """The expected calibration error (ECE) of top-class probabilities, in bins of equal width, the last closed."""
    confidences, correct = as_array(confidences, float64=True), as_array(correct, float64=True)
    if confidences.ndim != 1 or confidences.shape != correct.shape or not len(correct):
        raise ValueError(
            f"confidences and correct must both have shape (N,), not {confidences.shape} and {correct.shape}"
        )
    if not ((confidences >= 0) & (confidences <= 1)).all():
        raise ValueError("confidences must be probabilities, from 0 to 1")
    return float(np.abs(np.histogram(confidences, bins, (0, 1), weights=correct - confidences)[0]).sum() / len(correct))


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
