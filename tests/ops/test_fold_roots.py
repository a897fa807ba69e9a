import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import draw

from trajkern.ops import fold_roots
from trajkern.ops.roots import twin

pytestmark = pytest.mark.only("reference", "cpu", "cuda")

LAYOUTS = {
    "a class token": lambda x: torch.stack([x, -x], 1)[:, 0],
    "one row repeated": lambda x: x[:1].expand_as(x),
    "transposed": lambda x: x.T.contiguous().T,
    "tracked": lambda x: x.clone().requires_grad_(),
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float64": torch.Tensor.double,
}


def check(states, width):
    parts = []
    for state in states:
        x = state.detach().cpu().double()
        total = x.abs().sum(1, keepdim=True)
        signed = x.sign() * (x.abs() / total.where(total != 0, 1)).sqrt()
        folded = x.new_zeros(len(x), min(width, x.shape[1])).index_add(1, torch.arange(x.shape[1]) % width, signed)
        parts.append(folded.where(total.isfinite(), math.nan))
    path = fold_roots(states, width)
    assert (path.device, path.dtype, path.requires_grad) == (states[0].device, torch.float32, False)
    torch.testing.assert_close(path.cpu().double(), torch.cat(parts, 1), rtol=1e-5, atol=2e-6, equal_nan=True)


@given(batch=st.integers(0, 40), sizes=st.lists(st.integers(1, 200), min_size=1, max_size=4), width=st.integers(1, 70))
def test_any_size(device, batch, sizes, width):
    check([draw(batch, size, seed=seed).to(device) for seed, size in enumerate([*sizes, sizes[-1]])], width)


@pytest.mark.parametrize("width", [256, 2**40])
def test_wide_states(device, width):
    check([draw(20, 5003).to(device), draw(20, 2048).relu().to(device)], width)


def test_any_layout_and_dtype(device):
    for arrange in LAYOUTS.values():
        check([draw(5, 9).to(device), arrange(draw(5, 40).to(device))], 16)


def test_states_of_any_length(device):
    lengths = torch.tensor([0, 1e-42, 1e-30, 1, 1e30, 3e38])[:, None]
    check([(lengths * draw(6, size).clamp(-1, 1)).to(device) for size in (3, 100)], 32)


def test_float64_beyond_the_range_of_float32(device):
    x = draw(1, 100, dtype=torch.float64).clamp(-1, 1).to(device)
    path = fold_roots([torch.cat([x, 1e-300 * x, 1e308 * x])], 32)
    torch.testing.assert_close(path, path[:1].expand_as(path))
    assert path.all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_state(device, value):
    states = [draw(4, 43), draw(4, 43, seed=1), draw(4, 5)]
    states[0][0, 3] = states[1][2, 42] = value
    check([state.to(device) for state in states], 16)


def test_more_states_than_one_launch_takes(device):
    check(draw(2, 300).to(device).split(3, 1), 2)


@pytest.mark.only("cpu")
def test_the_kernel_runs_and_neither_the_batch_nor_the_threads_matter(device, threads, monkeypatch):
    monkeypatch.delattr(twin, "fold")
    states = draw(300, 1000).split([70, 900, 30], 1)
    threads(1)
    together = fold_roots(states, 50)
    threads(3)
    assert torch.equal(fold_roots(states, 50), together)
    assert torch.equal(fold_roots([state[117:118].clone() for state in states], 50), together[117:118])
