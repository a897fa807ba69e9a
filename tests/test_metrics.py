import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import auc, precision_recall_curve, roc_auc_score

from trajkern.metrics import evaluate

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
