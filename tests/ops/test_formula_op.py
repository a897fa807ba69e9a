"""Fused methods against the same code in float64 torch."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import draw

from trajkern.ops import fused
from trajkern.ops.formula.op import forget_traces
from trajkern.ops.formula.trace import trace


class Formulas:
    def __init__(self, width, device):
        self.table, self.mean = draw(4, width, seed=1).to(device), draw(width, seed=2).double().to(device)
        self.levels = draw(4, 9, seed=3).round().sort().values.to(device)

    @fused
    def everything(self, x, rows, k, unused=None):
        x, chosen = x.double(), self.table.index_select(0, rows)
        gaps = (self.mean - x).abs_()
        top = x.float().topk(k, sorted=False).values.double()
        columns = [top.sum(1), (-top).amax(1), (x * chosen).mean(1), gaps.log1p().logsumexp(1), 1 / x[:, -1]]
        columns.append(torch.linalg.vector_norm(x, dim=1).log().clamp_min(0.5).clamp_max(3))
        shared = torch.searchsorted(self.levels[0].double(), x[:, 0].nan_to_num(0, 0, 0), right=True)
        own = torch.searchsorted(self.levels.index_select(0, rows), chosen[:, 0][:, None] + 0, right=True)
        return torch.stack(columns, 1), (gaps.sqrt() - x.exp()).float(), 9 * shared + own[:, 0], x[:, 0] <= 0.1

    @fused
    def lookup(self, rows):
        return (self.table.index_select(0, rows),)


def check(x, k, device):
    rows = torch.arange(len(x)) % 4
    actual = Formulas(x.shape[1], device).everything(x.to(device), rows.to(device), k, None)
    expected = Formulas.everything.__wrapped__(Formulas(x.shape[1], "cpu"), x.detach(), rows, k)
    assert {result.device for result in actual} == {device}
    actual = [result.cpu() for result in actual]
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-11, atol=1e-11, equal_nan=True)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=2e-7, atol=0, equal_nan=True)


@given(batch=st.integers(0, 5), width=st.integers(1, 300), k=st.integers(1, 300), ties=st.booleans())
def test_any_size(device, batch, width, k, ties):
    x = draw(batch, width)
    check(x.round() if ties else x, min(k, width), device)


def test_rows_too_wide_for_shared_memory(device):
    check(draw(2, 4500), 100, device)


def test_any_layout(device):
    x = draw(3, 40)
    for arranged in (x.double(), x[:, 3:30], x.T.contiguous().T, x[:1].expand_as(x), x.clone().requires_grad_()):
        check(arranged, 5, device)


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, 3e38])
def test_awkward_values_behave_as_in_torch_and_stay_in_their_row(device, value):
    x = draw(3, 43)
    x[0, 0] = x[2, 42] = value
    check(x, 7, device)


def test_a_row_that_a_table_lacks_is_nan(device):
    formulas = Formulas(3, device)
    (rows,) = formulas.lookup(torch.tensor([3, 4, -1], device=device))
    assert torch.equal(rows[0], formulas.table[3])
    assert rows[1:].isnan().all()


def test_copies_and_changed_constants_are_traced_again(device):
    formulas, rows = Formulas(3, device), torch.tensor([1], device=device)
    formulas.lookup(rows)
    copies = [copy.deepcopy(formulas), pickle.loads(pickle.dumps(formulas))]
    copies[1].table = copies[1].table.to(device)  # the stand-in's tensors come back on the CPU
    forget_traces(formulas)
    for number, each in enumerate((formulas, *copies)):
        each.table = each.table + number + 1
        assert torch.equal(each.lookup(rows)[0], each.table[1:2])


@pytest.mark.only("cpu")
def test_neither_the_batch_nor_the_threads_matter(device, threads):
    formulas, x, rows = Formulas(500, device), draw(300, 500), torch.arange(300) % 4
    threads(1)
    together = formulas.everything(x, rows, 9)
    threads(3)
    for part in (slice(None), slice(117, 118)):
        assert all(map(torch.equal, formulas.everything(x[part], rows[part], 9), (each[part] for each in together)))


@pytest.mark.only("cpu", "cuda", "emulated")
def test_inputs_must_have_the_same_rows(device):
    with pytest.raises(ValueError, match="same number of rows"):
        Formulas(3, device).everything(draw(2, 3).to(device), torch.tensor([0], device=device), 1)


def added_under_another_name(x, rows):
    other = doubled = 2 * x
    other += 1
    return doubled


@pytest.mark.parametrize(
    "code",
    [
        lambda x, rows: (x <= 0).sum(1),
        lambda x, rows: (x <= 0) * (x <= 1),
        lambda x, rows: (x <= 0) + 2,
        lambda x, rows: rows * torch.tensor(0.5),
        lambda x, rows: (rows - 2).abs().clamp_min(1),
        added_under_another_name,
    ],
)
def test_counts_integers_and_augmented_assignments_are_torchs(device, code):
    class Owner:
        @fused
        def method(self, x, rows):
            return (code(x, rows),)

    x, rows = draw(5, 4).to(device), torch.arange(5, device=device)
    torch.testing.assert_close(Owner().method(x, rows)[0], code(x, rows))


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.sum(0),
        lambda x: x.sin(),
        lambda x: torch.cumsum(x, 1),
        lambda x: x - x.sum(1),
        lambda x: x + torch.ones(2),
        lambda x: x + torch.ones(3, 3),
        lambda x: x[0, 0],
        lambda x: x if x[:, 0] <= 0 else -x,
        lambda x: x.topk(2, sorted=True).values,
        lambda x: x.to(torch.float16),
        lambda x: x + (x == 0),
        lambda x: x + (x != 0),
        lambda x: (x <= 0) + (x <= 1),
        lambda x: x.sum(1, dtype=torch.int64),
        lambda x: (x[:, 0].abs_(), x)[1],
        lambda x: (x[:, 0], x.abs_())[0],
        lambda x: (x.float().abs_(), x)[1],
    ],
)
def test_code_that_cannot_be_fused_is_refused(code):
    with pytest.raises((ValueError, TypeError, AttributeError, IndexError), match="a fused formula"):
        trace(lambda x: (code(x),), [draw(3, 3)], torch.device("cpu"))


@pytest.mark.only("cpu")
def test_the_binding_refuses_a_program_that_leaves_its_memory(device):
    from trajkern.ops import _cpu

    x, rows = draw(2, 6), torch.tensor([0, 1])
    program = trace(lambda *given: Formulas.everything.__wrapped__(Formulas(6, device), *given, 2), [x, rows], device)
    outputs = [torch.empty(2, *shape, dtype=dtype) for shape, dtype in program.outputs]
    arrays = tuple(tensor.numpy() for tensor in (x, rows, *outputs, *program.tables))
    _cpu.run_formula(program.code.numpy(), program.constants.numpy(), program.scratch_size, arrays, 2, 1)
    for line in range(len(program.code)):
        for field in (0, *range(2, 8)):
            for value in (2**31 - 1, -(2**31)):
                code = program.code.numpy().copy()
                code[line, field] = value
                with pytest.raises(ValueError, match="does not fit"):
                    _cpu.run_formula(code, program.constants.numpy(), program.scratch_size, arrays, 2, 1)
