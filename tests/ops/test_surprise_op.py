import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import DATA, assert_relative, check_surprise, draw, predictor, surprise_on, surprise_terms
from torch.nn.functional import gelu, linear

from trajkern.ops.base import exportable


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind != "huge"])
def test_awkward_data(device, kind):
    data = DATA[kind](12 * 4, 45).view(12, 4, 45)
    check_surprise(predictor(5, 4, 45, 37) | {"routes": data[:5]}, data[5:], device)


@given(layers=st.integers(2, 14), width=st.integers(4, 100), hidden=st.integers(1, 80), batch=st.integers(1, 12))
def test_any_size(device, layers, width, hidden, batch):
    check_surprise(predictor(3, layers, width, hidden), draw(batch, layers, width), device)


@pytest.mark.large
@pytest.mark.parametrize("batch", [1, 7, 40, 300])
def test_the_size_of_a_base_transformer(device, batch):
    check_surprise(predictor(10, 12, 768, 512), draw(batch, 12, 768), device)


def nearly_predicted(model, batch, gap):
    """Paths about zero routes, each of whose states is within about `gap` of its prediction."""
    _, depth, w1, b1, w2, b2, _ = (tensor.double() for tensor in model.values())
    states = [draw(batch, len(b2), seed=8)]
    for layer, embedding in enumerate(depth):
        predicted = linear(gelu(linear(states[-1] + embedding, w1, b1)), w2, b2)
        states.append((predicted + gap * draw(batch, len(b2), seed=9 + layer)).float())
    return torch.stack(states, 1)


def root_bound(model, states):
    """The bound that docs/methods/kernels.md gives on the error of a term's square root, for zero routes."""
    _, depth, w1, b1, w2, b2, variance = (tensor.double().abs() for tensor in model.values())
    sizes = states.double().abs()
    uncancelled = sizes[:, 1:] + linear(linear(sizes[:, :-1] + depth, w1, b1), w2, b2)
    return (2 * len(b2) + len(b1) + 256) * 2**-24 * (uncancelled.square() / variance).sum(2).sqrt()


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 0])
@pytest.mark.parametrize(
    ("width", "hidden", "batch", "gain"), [(70, 50, 5, 1), (6, 9, 70, 1), (1, 1, 20, 1), (9, 6, 9, 300)]
)
def test_the_bound_holds_where_the_prediction_nearly_equals_the_state(device, width, hidden, batch, gain, gap):
    model = predictor(1, 4, width, hidden)
    model |= {"routes": 0 * model["routes"], "w1": gain * model["w1"], "b1": gain * model["b1"]}
    states, classes = nearly_predicted(model, batch, gap), torch.zeros(batch, dtype=torch.int64)
    exact, op = surprise_terms(model, states, classes).sqrt(), surprise_on(device, model)
    for run in (op, exportable(op)):
        error = (run(states.to(device), classes.to(device)).cpu().double().sqrt() - exact).abs()
        assert (error <= root_bound(model, states)).all()
        if width == 70:  # where roundings average out, as is usual
            assert (error <= 1e-6 * (states[:, 1:].square() / model["variance"]).sum(2).sqrt()).all()


def test_gelu_is_the_erf_form_over_its_whole_range(device):
    one, inputs = torch.ones(1, 1), torch.linspace(-12, 12, 481)
    model = {"routes": torch.zeros(1, 2, 1), "depth": 0 * one, "w1": one, "b1": 0 * one[0], "w2": one}
    model |= {"b2": 0 * one[0], "variance": one}
    targets = gelu(inputs) + 0.05  # the tanh form is 5e-4 off, which would show as 2%
    check_surprise(model, torch.stack([inputs, targets], 1)[:, :, None], device)


def test_float64_keeps_differences_that_float32_would_lose(device):
    model = predictor(3, 3, 10, 8)
    model["routes"] = 1e9 + model["routes"].double()
    check_surprise(model, 1e9 + draw(4, 3, 10, dtype=torch.float64), device)


def test_a_state_that_is_not_finite_affects_no_other_sample(device):
    op = surprise_on(device, predictor(3, 3, 20, 16))
    states, classes = draw(4, 3, 20).to(device), torch.zeros(4, dtype=torch.int64, device=device)
    clean = op(states, classes)
    states[0, 1, 19], states[2, 1, 0] = math.nan, math.inf
    terms = op(states, classes)
    assert not terms[[0, 2]].isfinite().any()
    assert torch.equal(terms[[1, 3]], clean[[1, 3]])


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_class_out_of_range_raises_on_the_cpu(device, label):
    with pytest.raises(ValueError, match=f"class {label} in row 1 is out of range for 3 routes"):
        surprise_on(device, predictor(3, 3, 8, 8))(draw(2, 3, 8), [0, label])


@pytest.mark.only("cuda", "emulated")
def test_a_class_out_of_range_gives_nan_on_a_gpu(device):
    classes = torch.tensor([0, -1, 3, 2, 2**40], device=device)
    terms = surprise_on(device, predictor(3, 3, 8, 8))(draw(5, 3, 8).to(device), classes)
    assert terms.isnan().all(1).tolist() == terms.isnan().any(1).tolist() == [False, True, True, False, True]


@pytest.mark.large
def test_a_batch_of_50_000(device):
    check_surprise(predictor(3, 3, 16, 16), draw(50_000, 3, 16), device)


@pytest.mark.only("cpu")
def test_bfloat16_is_close_and_survives_a_copy(device, backend):
    model, states, classes = predictor(3, 5, 300, 200), draw(30, 5, 300), torch.arange(30) % 3
    op = surprise_on(device, model, bfloat16=True)
    terms = op(states, classes)
    assert_relative(terms, surprise_terms(model, states, classes), 2e-3)
    assert torch.equal(terms, surprise_on(device, model)(states, classes)) != backend.endswith("bf16")
    assert torch.equal(type(op).from_state_dict(op.state_dict())(states[7:8], classes[7:8]), terms[7:8])
