import math

import numpy as np
import pytest
import torch
from oracles import draw, linear_predictor, predictor
from scipy.sparse import csr_matrix

from trajkern.ops import KnnBank, LinearSurprise, Mahalanobis, Surprise, fold_roots
from trajkern.ops.paths import project_path


def with_nan(tensor, row):
    tensor[row].view(-1)[0] = math.nan
    return tensor


def linear(**changes):
    return LinearSurprise(**linear_predictor(3, [4, 2, 3]) | changes)


def saved_linear(**changes):
    return LinearSurprise.from_state_dict(linear().state_dict() | changes)


def surprise(**changes):
    return Surprise(**predictor(3, 3, 4, 5) | changes)


def bank():
    return KnnBank(draw(3, 4))


FAULTS = [
    (lambda: bank().topk(draw(1, 4), 6), ValueError, "k = 6 .* 3 rows"),
    (lambda: bank().kth_distance(draw(1, 4), 0), ValueError, "k = 0"),
    (lambda: bank().topk(draw(1, 4), 2.0), TypeError, "k must be an integer"),
    (lambda: bank().topk(draw(1, 5), 1), ValueError, r"queries must have shape \(N, 4\), not \(1, 5\)"),
    (lambda: bank().topk(draw(4), 1), ValueError, "queries must have shape"),
    (lambda: bank().topk("text", 1), TypeError, "real numbers"),
    (lambda: bank().topk(None, 1), TypeError, "real numbers"),
    (lambda: bank().topk(draw(1, 4).cfloat(), 1), TypeError, "real numbers"),
    (lambda: bank().topk(draw(1, 4).to_sparse(), 1), TypeError, "dense"),
    (lambda: bank().topk(draw(1, 4).to("meta"), 1), TypeError, "holds data"),
    (lambda: KnnBank(draw(0, 4)), ValueError, "the bank is empty"),
    (lambda: KnnBank(draw(4, 0)), ValueError, "the bank is empty"),
    (lambda: KnnBank(with_nan(draw(9, 4), 7)), ValueError, "NaN or an infinity in row 7"),
    (lambda: KnnBank(np.array([[1, math.inf]])), ValueError, "NaN or an infinity in row 0"),
    (lambda: Mahalanobis(draw(2, 4), torch.eye(5)), ValueError, r"covariance must have shape \(4, 4\)"),
    (lambda: Mahalanobis(draw(2, 4), draw(4, 4)), ValueError, "not symmetric"),
    (lambda: Mahalanobis(draw(2, 4), -torch.eye(4)), ValueError, "not positive semi-definite"),
    (lambda: Mahalanobis(with_nan(draw(2, 4), 1), torch.eye(4)), ValueError, "means has a NaN .* row 1"),
    (lambda: Mahalanobis(draw(2, 4), torch.eye(4)).nearest(draw(1, 3)), ValueError, "x must have shape"),
    (lambda: Mahalanobis(draw(2, 4), torch.eye(4)).nearest_and_background(draw(1, 4)), ValueError, "no background"),
    (lambda: Mahalanobis.from_state_dict({"means": draw(2, 4), "factor": draw(4, 4)}), ValueError, "triangular"),
    (lambda: Mahalanobis.from_state_dict({"means": draw(2, 4), "factor": draw(99, 4).triu()}), ValueError, "rows"),
    (lambda: surprise(routes=draw(3, 1, 4)), ValueError, "at least two layers"),
    (lambda: surprise(w2=draw(5, 4)), ValueError, r"w2 must have shape \(4, 5\)"),
    (lambda: surprise(variance=torch.zeros(2, 4)), ValueError, "variance must be positive"),
    (lambda: surprise()(draw(2, 4, 4), [0, 0]), ValueError, "states must have shape"),
    (lambda: surprise()(draw(2, 3, 4), [0]), ValueError, r"classes must have shape \(2,\)"),
    (lambda: surprise()(draw(2, 3, 4), [0.0, 1.0]), TypeError, "classes must be integers"),
    (lambda: surprise(b2=1e300 * draw(4).double()), ValueError, "b2, in float32, has a NaN or an infinity"),
    (lambda: surprise(bfloat16=torch.ones(2)), ValueError, "bfloat16 must be one flag"),
    (lambda: bank().topk(torch.zeros(1, 4).byte().view(torch.bits8), 1), TypeError, "real numbers"),
    (lambda: Mahalanobis(draw(2, 4), torch.eye(4), (draw(4),)), ValueError, "must be a pair"),
    (lambda: Mahalanobis(draw(2, 4), np.full((4, 4), 1.7e308)), ValueError, "too large|cannot be factored"),
    (lambda: linear(weights=[]), ValueError, "at least one matrix"),
    (lambda: linear(weights=[draw(2, 4), draw(2, 3)]), ValueError, r"weights\[1\] must have shape \(D, 2\)"),
    (lambda: linear(weights=[1e300 * draw(5, 4).double()]), ValueError, r"weights\[0\], in float32, has a NaN"),
    (lambda: linear(routes=draw(3, 8)), ValueError, r"routes must have shape \(C, 9\)"),
    (lambda: linear(variance=torch.ones(9)), ValueError, r"variance must have shape \(5\)"),
    (lambda: linear(variance=torch.zeros(5)), ValueError, "variance must be positive"),
    (lambda: linear()(draw(2, 8), [0, 0]), ValueError, r"paths must have shape \(N, 9\)"),
    (lambda: saved_linear(widths=torch.tensor([4, 0, 5])), ValueError, "widths must be two or more positive"),
    (lambda: saved_linear(widths=torch.tensor([4, 3, 2])), ValueError, r"weights must have shape \(18,\)"),
    (lambda: saved_linear(bias=draw(5)), ValueError, "a saved LinearSurprise has routes"),
    (lambda: fold_roots([], 4), ValueError, "at least one state"),
    (lambda: fold_roots([draw(2, 3), draw(1, 3)], 4), ValueError, "with the same N"),
    (lambda: fold_roots([draw(2, 3, 4)], 4), ValueError, r"each of shape \(N, D\)"),
    (lambda: fold_roots([draw(2, 3)], 0), ValueError, "width must be at least 1"),
    (lambda: project_path([], [], unit_states=False), ValueError, "at least one state"),
    (lambda: project_path([draw(2, 3), draw(2, 4)], [], unit_states=False), ValueError, "need projections"),
]


@pytest.mark.parametrize(("fault", "error", "message"), FAULTS)
def test_the_error_names_the_cause(fault, error, message):
    with pytest.raises(error, match=message):
        fault()


@pytest.mark.parametrize("queries", [np.ones((1, 4))[::-1], np.ones((1, 4), np.longdouble)], ids=["reversed", "long"])
def test_arrays_that_torch_cannot_view_are_accepted(queries):
    assert KnnBank(torch.zeros(3, 4)).kth_distance(queries, 1).tolist() == [4]


def test_later_writes_to_the_callers_rows_do_not_reach_the_bank():
    rows = draw(5, 4)
    kept, queries = KnnBank(rows), rows.clone()
    rows.fill_(math.nan)
    assert kept.kth_distance(queries, 1).eq(0).all()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda bank, rows: bank.topk(rows[0], 1), r"pass x\[None\]"),
        (lambda bank, rows: bank.add(rows[0]), r"pass x\[None\]"),
        (lambda bank, rows: bank.topk(rows[0, :2], 1), r"not \(2,\)$"),
        (lambda bank, rows: bank.topk(1, rows), "the queries come first"),
        (lambda bank, rows: bank.remove(rows[0] > 0), "not a mask"),
        (lambda bank, rows: KnnBank(rows, "euclidean"), "did you mean 'l2'"),
        (lambda bank, rows: KnnBank(rows, "manhattan"), "not 'manhattan'$"),
        (lambda bank, rows: KnnBank(csr_matrix(rows)), r"pass its \.toarray\(\)"),
    ],
)
def test_a_first_users_mistakes_get_the_next_step(call, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        call(KnnBank(np.eye(3)), np.eye(3))


def test_a_small_bank_is_built_without_its_folder_as_released():
    with pytest.warns(UserWarning, match="no folder absent"):
        assert len(KnnBank.from_chunks([np.eye(3)], directory="absent")) == 3
