"""Measures a model itself: its accuracy, its feature space, and histograms of its logits and features."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core import metrics
from trajkern.core.activations import Activations
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.pipeline.head import has_columns_as_labels
from trajkern.study.config.splits import Split
from trajkern.study.running.model_runner import ModelRunner

_NEAR_ZERO = 1e-3
_BINS = 40
_SAMPLED_VALUES = 200_000


def feature_statistics(chunks: Iterable[Tensor]) -> dict[str, float]:
    """Returns statistics of (N, D) features that come in chunks. Variances divide by N, and sparsity is in percent."""
    moments, norms, near_zero = None, [], 0
    for chunk in chunks:
        moments = moments or ClassMoments(chunk.shape[1], chunk.device)
        moments.add(chunk, torch.zeros(len(chunk), dtype=torch.int64, device=chunk.device))
        norms.append(chunk.double().norm(dim=1))
        near_zero += int((chunk.abs() < _NEAR_ZERO).sum())
    if moments is None:
        raise ValueError("there are no features")
    covariance, lengths = moments.covariance, torch.cat(norms)
    return {
        "total_variance": float(covariance.trace()),
        # This equals (Σλ)² / Σλ² of the eigenvalues.
        "participation_ratio": float(covariance.trace() ** 2 / covariance.square().sum()),
        "sparsity": 100 * near_zero / (len(lengths) * len(covariance)),
        "norm_mean": float(lengths.mean()),
        "norm_std": float(lengths.std(correction=0)),
    }


def predictions(runner: ModelRunner) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns the top probability of each ID test image, and whether its prediction is right.

    Both are None if the model has no logits, or if the labels are not the head's classes.
    """
    confidences, correct = [], []
    for rows in runner.rows(runner.plan.splits.test):
        if rows.logits is None or not isinstance(rows.labels, Tensor):
            return None, None
        if runner.head.classes is None and not has_columns_as_labels(rows):
            return None, None
        confidences.append(rows.logits.double().softmax(1).amax(1).nan_to_num(0))
        correct.append(rows.logits.argmax(1) == rows.labels.to(rows.logits.device))
    return torch.cat(confidences).cpu().numpy(), torch.cat(correct).cpu().numpy()


def summary_of(runner: ModelRunner) -> dict[str, Any]:
    """Returns what study.json says about a model, whatever the detectors."""
    splits = runner.plan.splits
    features = feature_statistics(_features(rows) for rows in runner.rows(splits.test))
    confidences, correct = predictions(runner)
    accuracy = ece = math.nan
    if confidences is not None and correct is not None:
        accuracy, ece = 100 * float(correct.mean()), 100 * metrics.calibration_error(confidences, correct)
    return {
        "accuracy": accuracy,
        "ece": ece,
        "head_fitted": runner.head.fitted is not None,
        "unreadable": [name for split in splits.extracted for name in runner.cache().unreadable(split)],
        "skipped_rows": [runner.cache().skipped_rows(split) for split in (splits.test, *splits.ood)],
        "features": features,
        "histograms": {
            "max_logit": _histograms(runner, lambda rows: None if rows.logits is None else rows.logits.amax(1)),
            "activation": _histograms(runner, _features),
        },
    }


def _features(rows: Activations) -> Tensor:
    assert rows.features is not None
    return rows.features


def _histograms(runner: ModelRunner, values_of: Callable[[Activations], Tensor | None]) -> dict[str, Any] | None:
    """Returns a histogram for ID test and one for each OOD set, in common bins that leave out the extremes."""
    splits, random = runner.plan.splits, np.random.default_rng(0)

    def sample(split: Split) -> np.ndarray:
        parts = [np.zeros(0)]
        for rows in runner.rows(split):
            if (values := values_of(rows)) is not None:
                finite = values[values.isfinite()].cpu().numpy()
                parts.append(random.permutation(finite)[: math.ceil(_SAMPLED_VALUES * len(rows) / len(split.images))])
        return np.concatenate(parts)

    samples = [sample(split) for split in (splits.test, *splits.ood)]
    if not all(map(len, samples)):
        return None
    ranges = np.array([np.quantile(values, [0.0005, 0.9995]) for values in samples])
    edges = np.histogram_bin_edges([], _BINS, (ranges.min(), ranges.max()))
    return {"edges": edges.tolist(), "shares": [(np.histogram(v, edges)[0] / len(v)).tolist() for v in samples]}
