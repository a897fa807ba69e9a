"""When a bank on the CPU builds its index, and that the index changes no answer."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import draw

from trajkern.ops import KnnBank, backend
from trajkern.ops.knn.centre import centre_of

if not backend.cpu_targets():
    pytest.skip("the CPU kernels are not built", allow_module_level=True)

from trajkern.ops import _cpu
from trajkern.ops.knn import cpu

ROWS, QUERIES = draw(4100, 128), draw(10, 128, seed=1)


@pytest.fixture
def built(monkeypatch):
    """The kinds of the indexes that are built. The full one pays after 100 queries."""
    kinds, build = [], cpu.build_index

    def build_index(rows, target, quick=False):
        kinds.append("quick" if quick else "full")
        return build(rows, target, quick=quick)

    monkeypatch.delenv(backend.VARIABLE, raising=False)
    monkeypatch.setattr(cpu, "build_index", build_index)
    monkeypatch.setattr(cpu, "_QUERIES_THAT_PAY", 100)
    monkeypatch.setattr(cpu, "_FIXED_ROWS", 0)
    return kinds


def test_each_index_is_built_once_when_it_pays_and_changes_no_answer(built):
    bank = KnnBank(ROWS)
    assert built == []
    first = bank.topk(QUERIES, 5)
    assert built == ["quick"]
    with ThreadPoolExecutor(4) as pool:
        later = list(pool.map(lambda _: bank.topk(QUERIES, 5), range(20)))
    assert built == ["quick", "full"]
    torch.testing.assert_close([*later, bank.topk(QUERIES, 5)], [first] * 21, rtol=0, atol=0)


def test_a_large_first_search_skips_the_quick_index(built):
    KnnBank(ROWS).topk(ROWS[:100], 1)
    assert built == ["full"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: KnnBank(ROWS).pack().pack(),
        lambda: KnnBank(ROWS).to("cpu"),
        lambda: KnnBank.from_chunks([ROWS]),
        lambda: KnnBank.from_state_dict({"rows": ROWS}),
    ],
)
def test_a_bank_that_is_to_serve_never_pauses(built, make):
    bank = make()
    assert built == ["full"]
    bank.topk(ROWS[:100], 1)
    assert built == ["full"]
    copy.copy(bank).topk(QUERIES, 1)
    assert built == ["full", "full"]


@pytest.mark.parametrize("size", [1e5, 1e37])
def test_a_huge_row_does_not_move_the_centre(size):
    rows = 1000 + draw(100, 8)
    rows[17] = size
    assert (centre_of(rows) - 1000).abs().max() < 0.5


def test_large_rows_are_checked_and_copied_in_pieces(monkeypatch):
    monkeypatch.setattr("trajkern.ops.inputs._PIECE_ELEMENTS", 30)
    rows = draw(50, 4)
    rows[:2] = 3e38
    assert torch.equal(KnnBank(rows).rows, rows)
    rows[:2], rows[49, 3] = 0, torch.inf
    with pytest.raises(ValueError, match="in row 49"):
        KnnBank(rows)


def test_the_order_keeps_clusters_in_whole_panels():
    labels = torch.arange(8 * _cpu.PANEL) % 8
    keys = 0.01 * draw(len(labels), _cpu.KEY_WIDTH) + labels[:, None]
    order = torch.from_numpy(_cpu.order_rows(keys.numpy(), 2))
    assert labels[order].view(8, -1).diff().eq(0).all()


@pytest.mark.parametrize("count", [1, 32, 33, 65, 1000])
@pytest.mark.parametrize("value", [0, 3e38, torch.nan])
def test_the_order_names_each_row_once_whatever_the_keys(count, value):
    keys = draw(count, _cpu.KEY_WIDTH)
    keys[::2] = value
    assert sorted(_cpu.order_rows(keys.numpy(), 2)) == list(range(count))
