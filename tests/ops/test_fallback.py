"""The paths that only the fallback's kNN search has. The tests of every back end cover the rest."""

import pytest
import torch
from oracles import DATA, check_knn, draw
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

from trajkern.ops import KnnBank
from trajkern.ops.knn import fallback, twin

pytestmark = pytest.mark.only("fallback")


@pytest.fixture
def twin_queries(monkeypatch):
    """Lists the number of queries in each search that is left to the twin."""
    counts, build = [], twin.pack

    def counting(rows):
        search = build(rows)
        return lambda queries, *options: counts.append(len(queries)) or search(queries, *options)

    monkeypatch.setattr(twin, "pack", counting)
    return counts


@pytest.mark.parametrize("kind", DATA)
def test_several_tiles_and_groups(device, monkeypatch, kind):
    monkeypatch.setattr(fallback, "TILE_PAIRS", 700)
    monkeypatch.setattr(fallback, "MAX_QUERIES", 3)
    monkeypatch.setattr(fallback, "CPU_DIFFERENCES", 2000)
    data = DATA[kind](1008, 40)
    check_knn(data[7:], data[:7], [1, 30, 400], device)


def test_near_far_and_duplicate_queries_need_no_float64_product(device, twin_queries):
    rows = DATA["clustered"](4000, 256)
    queries = torch.cat([rows[:5], 1.01 * rows[:5], normalize(draw(5, 256, seed=3))])
    check_knn(torch.cat([rows, rows[:3]]), queries, [1, 50, 1000], device)
    assert twin_queries == []


def test_a_tight_cluster_is_searched_again_with_more_candidates(device, twin_queries):
    rows = draw(4000, 32)
    rows[::40] = rows[0] + 1e-5 * draw(100, 32, seed=1)
    check_knn(rows, rows[:240:20], [5], device)
    assert twin_queries == []


@pytest.mark.parametrize(("zeros", "expected"), [(1, []), (6, [6, 6])])
def test_queries_that_tie_with_every_row_go_to_the_twin_only_if_many(device, twin_queries, zeros, expected):
    rows, queries = normalize(draw(3000, 32)), normalize(draw(9, 32, seed=1))
    queries[2 : 2 + zeros] = 0
    check_knn(rows, queries, [10], device)
    assert twin_queries == expected


@pytest.mark.parametrize("kind", ["few values", "nearly equal", "far from the origin", "mixed norms"])
def test_distances_and_indices_are_those_of_a_full_sort(device, kind):
    data = DATA[kind](2006, 24)
    rows, queries = data[6:], data[:6]
    distances, indices = (queries.double()[:, None] - rows).square().sum(2).float().sort(stable=True)
    torch.testing.assert_close(KnnBank(rows).topk(queries, 20), (distances[:, :20], indices[:, :20]), rtol=0, atol=0)


class Operators(TorchDispatchMode):
    """Records the largest new tensor, and the precision of each matrix product."""

    def __init__(self):
        super().__init__()
        self.largest, self.products = 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "mm" in operator.__name__:
            self.products.add((result.dtype, torch.get_float32_matmul_precision()))
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_reduced_precision_settings_do_not_reach_the_product(device):
    rows, queries = draw(500, 64), draw(4, 64, seed=1)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            check_knn(rows, queries, [5], device)
            bank = KnnBank(rows)
            with Operators() as seen:
                bank.topk(queries, 5)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen.products == {(torch.float32, "highest")}


def test_no_temporary_grows_with_the_bank_or_the_batch(device, monkeypatch):
    monkeypatch.setattr(fallback, "TILE_PAIRS", 1 << 15)
    monkeypatch.setattr(fallback, "MAX_QUERIES", 64)
    monkeypatch.setattr(fallback, "CPU_DIFFERENCES", 1 << 12)
    bank, queries = KnnBank(draw(10_000, 16)), draw(300, 16, seed=1)
    with Operators() as seen:
        bank.topk(queries, 10)
    assert 0 < seen.largest <= 4 * fallback.TILE_PAIRS
