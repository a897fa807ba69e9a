"""The bank as an index: its metrics, adding and removing rows, and each row's neighbours."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import draw
from torch.nn.functional import normalize

from trajkern.io import storage
from trajkern.ops import KnnBank, backend
from trajkern.ops.base import exportable
from trajkern.ops.knn import blocks

each_metric = pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])


def costs(metric, rows, queries):
    """Returns each pair's distance, or minus its product, in float64. A row of NaN comes last."""
    rows, queries = rows.double(), queries.double()[:, None]
    if metric == "ip":
        return -(queries * rows).sum(2)
    if metric == "l2":
        return (queries - rows).square().sum(2)
    halves = (normalize(queries, dim=2, eps=1e-300) - normalize(rows, eps=1e-300)).square().sum(2) / 2
    return halves.where(queries.any(2) & rows.any(1) | halves.isnan(), 1)


def assert_best(metric, found, table):
    expected = (table if metric == "ip" else table.float()).sort(stable=True)
    values, indices = (part[:, : found[0].shape[1]] for part in expected)
    assert torch.equal(found[1].cpu(), indices.where(~values.isnan(), -1))
    values = (-values if metric == "ip" else values).float()
    torch.testing.assert_close(found[0].cpu(), values, rtol=2e-5, atol=1e-28, equal_nan=True)


def check(bank, rows, queries, k):
    found = bank.topk(queries.to(bank.device), k)
    assert_best(bank.metric, found, costs(bank.metric, rows, queries))
    return found


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_SHORTEST", 4)


@each_metric
def test_a_row_is_not_its_own_neighbour_but_its_duplicates_are(device, metric):
    rows = draw(12, 5)
    rows[2:12:2], rows[3] = rows[0], 0
    bank = KnnBank(rows.to(device), metric)
    bank.remove(1)
    rows[1] = math.nan
    assert_best(metric, bank.neighbours(3), costs(metric, rows, rows).fill_diagonal_(math.nan))
    with pytest.raises(ValueError, match="k = 11 must be between 1 and the number of other rows, 10"):
        bank.neighbours(11)


@pytest.mark.parametrize("metric", ["cosine", "ip"])
@pytest.mark.parametrize("k", [4, 150])
def test_lengths_that_differ_widely_and_zeros(device, metric, k):
    rows, queries = draw(150, 7), draw(5, 7, seed=1)
    rows[:20] *= 1e-22
    rows[20] *= 1e20
    rows[30:33], rows[40:43] = 0, rows[50]
    queries[0], queries[1], queries[2, 3] = 0, -1e-9 * rows[20].sign(), math.nan
    bank = KnnBank(rows.to(device), metric)
    table = costs(metric, rows, queries)
    found = bank.topk(queries.to(device), k)
    assert_best(metric, found, table)
    torch.testing.assert_close(bank.kth_distance(queries.to(device), k), found[0][:, -1], equal_nan=True)
    assert bank.topk(queries[:0].to(device), k)[1].shape == (0, k)


@pytest.mark.parametrize("metric", ["cosine", "ip"])
def test_rows_that_float32_directions_cannot_tell_apart(device, metric):
    data = 1e6 + draw(122, 6)
    queries = data[:2] if metric == "cosine" else torch.cat([data[:2], data[:1] - 1e6])
    check(KnnBank(data[2:].to(device), metric), data[2:], queries, 3)


@pytest.mark.parametrize("metric", ["cosine", "ip"])
def test_a_bank_of_zeros(metric):
    check(KnnBank(torch.zeros(4, 3), metric), torch.zeros(4, 3), draw(2, 3), 3)


@each_metric
@pytest.mark.large
def test_any_additions_and_removals(device, metric, short_blocks):
    generator, queries = torch.Generator().manual_seed(0), draw(3, 4, seed=1)
    rows = draw(200, 4)
    bank = KnnBank(rows.to(device), metric)
    for step, count in enumerate([30, 1, 9, 0, 3, 70, 300]):
        new = draw(count, 4, seed=2 + step)
        assert bank.add(new).tolist() == list(range(len(rows), len(rows) + count))
        rows = torch.cat([rows, new])
        present = rows[:, 0].isfinite().nonzero()[:, 0]
        removed = present[torch.randperm(len(present), generator=generator)[: 6 * step]]
        bank.remove(removed)
        rows[removed] = math.nan
        assert len(bank) == len(present) - len(removed)
        check(bank, rows, queries, len(bank) if step % 3 == 2 else 5)
    torch.testing.assert_close(bank.rows.cpu(), rows, rtol=0, atol=0, equal_nan=True)


@each_metric
def test_a_query_whose_nearest_rows_are_all_removed(device, metric, short_blocks):
    rows, queries = draw(203, 4), draw(2, 4, seed=1)
    bank = KnnBank(rows[:200].to(device), metric)
    bank.add(rows[200:])
    removed = costs(metric, rows, queries)[0].argsort()[:40]
    bank.remove(removed)
    rows[removed] = math.nan
    distances, indices = check(bank, rows, queries, 4)
    if metric != "ip":
        radius = distances[0, 1].item()
        clipped = distances.clamp_max(radius), indices.where(distances <= radius, -1)
        torch.testing.assert_close(bank.topk(queries.to(device), 4, at_most=radius), clipped, rtol=0, atol=0)


def test_a_change_packs_only_the_new_rows(monkeypatch):
    bank, packed, pack = KnnBank(draw(3000, 4)).pack(), [], backend.pack

    def counting(name, state, *others, **options):
        packed.append(len(state["rows"]))
        return pack(name, state, *others, **options)

    monkeypatch.setattr(backend, "pack", counting)
    bank.add(draw(10, 4))
    bank.remove(range(700))
    bank.add(draw(5, 4))
    bank.topk(draw(1, 4), 3)
    assert packed == [10, 15]
    bank.remove(range(700, 800))
    assert packed == [10, 15, 2200]


def test_an_emptied_bank_fills_again_with_new_indices():
    bank = KnnBank(draw(3, 2))
    bank.remove([0, 1, 2, 2])
    bank = KnnBank.from_state_dict(bank.state_dict())
    with pytest.raises(ValueError, match="the bank's size, 0 rows"):
        bank.topk(draw(1, 2), 1)
    bank.add([[5.0, 5.0]])
    assert bank.topk(draw(1, 2), 1)[1].item() == 3


@each_metric
@pytest.mark.parametrize("large", [False, True])
def test_a_changed_bank_is_saved_and_copied(metric, large, short_blocks, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(storage, "MAPPED_BYTES", 256)
    rows, queries = draw(123, 4), draw(3, 4, seed=1)
    bank = KnnBank.from_chunks(rows[:100].split(30), metric=metric)
    bank.add(rows[100:])
    bank.remove([5, 122])
    rows[[5, 122]] = math.nan
    bank.save(tmp_path / "bank")
    state = bank.state_dict()
    assert len(state["rows"]) == 99 + large
    assert ("1.index.order" in state) == (large and metric == "l2" and backend.cpu_target() is not None)
    for twin in (KnnBank.load(tmp_path / "bank", verify=True), copy.copy(bank), pickle.loads(pickle.dumps(bank))):
        check(twin, rows, queries, 121)
        assert twin.add(rows[:1]).item() == 123
    assert len(bank) == 121


@pytest.mark.parametrize(
    "damage",
    [
        {"metric": torch.tensor([3])},
        {"next_index": torch.tensor([4])},
        {"indices": torch.tensor([0, 2, 2, 3, 4])},
        {"indices": torch.arange(4)},
        {"2.rows": torch.ones(1, 2)},
    ],
)
def test_a_damaged_state_is_refused(damage):
    bank = KnnBank(draw(4, 2))
    bank.add(draw(1, 2))
    with pytest.raises(ValueError, match="a saved bank"):
        KnnBank.from_state_dict(bank.state_dict() | damage)


def test_a_refused_change_changes_nothing():
    bank = KnnBank(draw(9, 2), "ip")
    bank.remove(3)
    for call, error, message in [
        (lambda: bank.remove([0, 3]), IndexError, "row 3 was removed before"),
        (lambda: bank.remove([0, 9]), IndexError, "there is no row 9"),
        (lambda: bank.remove([0, -1]), IndexError, "there is no row -1"),
        (lambda: bank.remove([1.0]), TypeError, "must be integers"),
        (lambda: bank.remove(torch.ones(9, dtype=torch.bool)), TypeError, "not a mask"),
        (lambda: bank.add(draw(2, 3)), ValueError, r"shape \(N, 2\)"),
        (lambda: bank.add(torch.full((1, 2), 1e300, dtype=torch.float64)), ValueError, "an infinity in row 0"),
        (lambda: bank.topk(draw(1, 2), 1, at_most=1), ValueError, "has none"),
        (lambda: KnnBank(draw(1, 2), "l1"), ValueError, "metric must be one of"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (len(bank), len(bank.rows)) == (8, 9)


def test_threads_may_add_and_search_at_once(short_blocks):
    rows = draw(60, 4)
    bank = KnnBank(rows[:20])

    def add_and_find(row):
        return bank.add(row[None]).item(), bank.topk(row[None], 1)[1].item()

    with ThreadPoolExecutor(4) as pool:
        given, found = zip(*pool.map(add_and_find, rows[20:]), strict=True)
    assert given == found
    assert sorted(given) == list(range(20, 60))


@each_metric
def test_compiled_and_exported_searches_follow_the_changes(metric):
    bank, queries = KnnBank(draw(30, 4), metric), draw(3, 4, seed=1)
    search = torch.compile(lambda x: bank.topk(x, 3), fullgraph=True, backend="aot_eager")
    bank.remove(search(queries)[1])
    bank.add(2 * queries)
    torch.testing.assert_close(search(queries), bank.topk(queries, 3), rtol=0, atol=0)
    torch.testing.assert_close(exportable(bank).topk(queries, 3), bank.topk(queries, 3))
