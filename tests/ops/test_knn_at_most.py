"""`at_most` clips a search's answer exactly, wherever the search runs."""

import math

import numpy as np
import pytest
import torch
from oracles import draw

from trajkern.ops import KnnBank
from trajkern.ops.base import exportable
from trajkern.ops.knn.segments import SegmentedBank


def assert_clipped(bank, queries, k, radius, whole):
    beyond = whole[0] > radius
    expected = whole[0].masked_fill(beyond, radius), whole[1].masked_fill(beyond, -1)
    found = *bank.topk(queries, k, at_most=radius), bank.kth_distance(queries, k, at_most=radius)
    torch.testing.assert_close(found, (*expected, expected[0][:, -1]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("count", "k"), [(3, 1), (6, 9)])
def test_the_answer_is_the_lesser_of_the_distance_and_the_radius(device, count, k):
    rows, queries = draw(600, 12).to(device), (draw(count, 12, seed=1) * torch.arange(count)[:, None]).to(device)
    queries[0], queries[-1, 3] = rows[7], math.nan
    bank = KnnBank(rows)
    whole = bank.topk(queries, k)
    for radius in (-0.0, whole[0][1, k // 2].item(), 30.1, math.inf):
        assert_clipped(bank, queries, k, radius, whole)


def test_a_row_at_exactly_the_radius_is_found_in_a_later_segment():
    rows, queries = torch.tensor([[5.0], [6], [2], [1]]), torch.zeros(1, 1)
    bank = SegmentedBank([KnnBank(rows[:2]), KnnBank(rows[2:])])
    assert_clipped(bank, queries, 3, 4, KnnBank(rows).topk(queries, 3))


def test_compiled_and_exported_searches_are_clipped():
    bank, queries = KnnBank(draw(50, 4)), draw(5, 4, seed=1)
    search = torch.compile(lambda x, r: bank.topk(x, 6, at_most=r), fullgraph=True, backend="aot_eager")
    for radius in (1.5, 2.5):
        torch.testing.assert_close(search(queries, radius), bank.topk(queries, 6, at_most=radius), rtol=0, atol=0)
    torch.testing.assert_close(exportable(bank).topk(queries, 6, at_most=2), bank.topk(queries, 6, at_most=2))


def test_the_radius_is_one_number_that_is_not_negative():
    bank, queries = KnnBank(torch.zeros(1, 1)), torch.full((1, 1), 3.0)
    for radius in (2, np.float32(2), np.int64(2), torch.tensor(2.0)):
        assert bank.kth_distance(queries, 1, at_most=radius).item() == 2
    assert bank.kth_distance(queries, 1, at_most=1e300).item() == 9
    for radius in (-1e-9, math.nan):
        with pytest.raises(ValueError, match="must not be negative or NaN"):
            bank.kth_distance(queries, 1, at_most=radius)
    for radius in ("2", True, np.True_, 2j, [2], torch.ones(2)):
        with pytest.raises(TypeError, match="at_most must be one real number"):
            bank.topk(queries, 1, at_most=radius)


@pytest.mark.only("cuda", "emulated")
def test_the_radius_keeps_the_lists_of_a_gpu_short(device, monkeypatch):
    from trajkern.ops.knn import cuda as knn_cuda

    bank, queries = KnnBank(draw(400, 12).to(device)), (9 + draw(2, 12, seed=1)).to(device)
    whole = bank.topk(queries, 3)
    monkeypatch.setattr(knn_cuda.CudaKnn, "plan", lambda self, queries, k: (queries, 100))
    overflowed = bank._kernel(device).overflowed = torch.zeros(1, dtype=torch.int32, device=device)
    assert_clipped(bank, queries, 3, 100, whole)
    assert overflowed.item() == 0
    assert_clipped(bank, queries, 3, 1e4, whole)
    assert overflowed.item() == 4
