import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import DATA, assert_relative, check_linear_surprise, draw, linear_errors, linear_predictor

from trajkern.ops import LinearSurprise

WIDTHS = [45, 1, 37, 64]
TOTAL = sum(WIDTHS)


def test_awkward_data(device):
    for make in DATA.values():
        data = make(12, TOTAL) / 1024  # so that the terms of huge data fit float32
        model = linear_predictor(5, WIDTHS) | {"routes": data[:5]}
        model["variance"] *= min(1, 1e10 * float(data.abs().max()))  # and those of tiny data
        check_linear_surprise(model, data[5:], device)


@given(widths=st.lists(st.integers(1, 100), min_size=2, max_size=6), batch=st.integers(1, 20))
def test_any_size(device, widths, batch):
    check_linear_surprise(linear_predictor(3, widths), draw(batch, sum(widths)), device)


@pytest.mark.large
@pytest.mark.parametrize(
    ("widths", "batch"),
    [(16 * [256], 1), (16 * [256], 100), (30 * [16, 33], 50), ([3, 2], 50_000)],
    ids=["one", "many", "deep", "long"],
)
def test_large_sizes(device, widths, batch):
    check_linear_surprise(linear_predictor(3, widths), draw(batch, sum(widths)), device)


@pytest.mark.large
@pytest.mark.only("cuda")
def test_a_batch_that_takes_several_launches(device):
    check_linear_surprise(linear_predictor(3, [2**16, 1]), draw(260, 2**16 + 1), device)


def test_ordinary_terms_have_a_small_relative_error(device):
    model, paths, classes = linear_predictor(3, [256, 256, 16]), draw(5, 528), torch.arange(5) % 3
    terms = LinearSurprise(**model).to(device)(paths.to(device), classes)
    assert_relative(terms, linear_errors(model, paths, classes)[0], 1e-5)


def test_the_bound_holds_where_the_prediction_nearly_equals_the_state(device):
    model = linear_predictor(1, [70, 40, 33])
    states = [draw(10, 70, dtype=torch.float64)]
    for matrix in model["weights"]:
        noise = torch.logspace(0, -9, 10)[:, None] * draw(10, len(matrix), seed=9)
        states.append(states[-1] @ matrix.double().T + noise)
    check_linear_surprise(model, (model["routes"] + torch.cat(states, 1)).float(), device)


def test_a_path_on_its_route_has_no_surprise(device):
    model = linear_predictor(3, WIDTHS)
    assert not LinearSurprise(**model).to(device)(model["routes"].to(device), [0, 1, 2]).any()


def test_float64_keeps_differences_that_float32_would_lose(device):
    model = linear_predictor(3, WIDTHS)
    model["routes"] = 1e9 + model["routes"].double()
    check_linear_surprise(model, 1e9 + draw(4, TOTAL, dtype=torch.float64), device)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_state_that_is_not_finite_affects_only_its_own_transitions(device, value):
    op, paths = LinearSurprise(**linear_predictor(3, WIDTHS)).to(device), draw(4, TOTAL).to(device)
    clean = op(paths, 4 * [0]).cpu()
    paths[0, 45], paths[2, -1] = value, value
    terms, spoiled = op(paths, 4 * [0]).cpu(), torch.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 0, 0]]).bool()
    assert not terms[spoiled].isfinite().any()
    assert torch.equal(terms[~spoiled], clean[~spoiled])


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_class_out_of_range_raises_on_the_cpu(device, label):
    with pytest.raises(ValueError, match=f"class {label} in row 1 is out of range for 3 routes"):
        LinearSurprise(**linear_predictor(3, WIDTHS))(draw(2, TOTAL), [0, label])


@pytest.mark.only("cuda", "emulated")
def test_a_class_out_of_range_gives_nan_on_a_gpu(device):
    op = LinearSurprise(**linear_predictor(3, WIDTHS)).to(device)
    terms = op(draw(5, TOTAL).to(device), [0, -1, 3, 2, 2**40])
    assert terms.isnan().all(1).tolist() == terms.isnan().any(1).tolist() == [False, True, True, False, True]


@pytest.mark.only("cpu")
def test_threads_that_share_one_matrix_change_nothing(device, threads):
    op, paths = LinearSurprise(**linear_predictor(1, [600, 600])), draw(3, 1200)
    threads(1)
    alone = op(paths, 3 * [0])
    threads(3)
    assert torch.equal(op(paths, 3 * [0]), alone)
