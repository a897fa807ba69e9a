import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import auc, precision_recall_curve, roc_auc_score

from trajkern.metrics import aupro, auroc, evaluate, pixel_auroc

scores_with_ties = st.lists(st.integers(-8, 8), min_size=1, max_size=60).map(np.array)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_large_separated_scores_are_perfect():
    assert astuple(evaluate([40, 41], [30, 31])) == (1, 0, 0, 1, 1)


@quick
@given(scores_with_ties, scores_with_ties)
def test_against_the_definitions_and_scikit_learn(inside, outside):
    result = evaluate(inside, outside)
    is_id, scores = np.r_[np.ones(len(inside)), np.zeros(len(outside))], np.r_[inside, outside]
    assert result.auroc == pytest.approx(roc_auc_score(is_id, scores))
    assert result.aupr_in == pytest.approx(auc(*precision_recall_curve(is_id, scores)[1::-1]))
    assert result.aupr_out == pytest.approx(auc(*precision_recall_curve(1 - is_id, -scores)[1::-1]))
    assert result.fpr95 == np.mean(outside >= np.sort(inside)[-math.ceil(95 * len(inside) / 100)])
    threshold = np.sort(outside)[math.ceil(95 * len(outside) / 100) - 1]
    assert result.fpr95_ood_positive == np.mean(inside <= threshold)


@quick
@given(scores_with_ties, scores_with_ties)
def test_only_the_order_matters(inside, outside):
    for increasing in (np.exp, lambda scores: 1e300 * scores, lambda scores: 40 + 1e-9 * scores):
        assert evaluate(increasing(inside), increasing(outside)) == evaluate(inside, outside)


def test_skewed_scores_keep_the_conventions_apart():
    result = evaluate(np.arange(100), [-1] * 9 + [79.5])
    assert (result.fpr95, result.fpr95_ood_positive) == (0.1, 0.8)
    assert result.aupr_in > 0.98 > 0.92 > result.aupr_out


def test_identical_sets_do_not_overshoot():
    result = evaluate(np.arange(100), np.arange(100))
    assert (result.auroc, result.fpr95, result.fpr95_ood_positive) == (0.5, 0.95, 0.95)


def test_tensors_and_rejected_rows():
    inside = torch.tensor([1.0, 2], dtype=torch.bfloat16, requires_grad=True)
    assert evaluate(inside, torch.tensor([-torch.inf, 1.5])).auroc == 0.75


@pytest.mark.parametrize(
    ("inside", "outside", "message"),
    [
        ([], [1], "no ID scores"),
        ([1], [], "no OOD scores"),
        ([1], [0, np.nan], "OOD score 1 is NaN"),
        ([[1, 2]], [1], r"shape \(N,\)"),
    ],
)
def test_bad_scores(inside, outside, message):
    with pytest.raises(ValueError, match=message):
        evaluate(inside, outside)


@pytest.mark.parametrize("seed", range(5))
def test_pixel_metrics_match_their_curves(seed):
    from scipy.ndimage import label

    random = np.random.default_rng(seed)
    masks = random.random((3, 9, 11)) < 0.15
    heat = np.round(random.normal(size=masks.shape) + masks, seed % 3)  # with ties
    labelled = [label(mask, np.ones((3, 3))) for mask in masks]
    defects = [
        each[regions == n + 1] for each, (regions, count) in zip(heat, labelled, strict=True) for n in range(count)
    ]
    levels = np.r_[np.inf, np.unique(heat)[::-1]]
    rates = [(heat[~masks] >= level).mean() for level in levels]
    overlaps = [np.mean([(defect >= level).mean() for defect in defects]) for level in levels]
    area = np.interp(np.linspace(0, 0.3, 100_001), rates, overlaps).mean()
    assert aupro(heat, masks) == pytest.approx(area, abs=1e-4)
    assert pixel_auroc(torch.from_numpy(heat), masks) == auroc(heat[masks], heat[~masks])


@pytest.mark.parametrize("metric", [aupro, pixel_auroc])
def test_pixel_metrics_refuse_what_they_cannot_measure(metric):
    masks = np.eye(2)[None]
    for heat, marks, text in [(masks[0], masks, "shape"), (masks * np.nan, masks, "NaN"), (masks, 0 * masks, "mark")]:
        with pytest.raises(ValueError, match=text):
            metric(heat, marks)
