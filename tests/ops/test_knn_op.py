import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import DATA, assert_relative, check_knn, draw, squared_distances

from trajkern.ops import KnnBank


@pytest.mark.parametrize("kind", DATA)
def test_awkward_data(device, kind):
    data = DATA[kind](707, 75)
    check_knn(data[7:], data[:7], [1, 37], device)


@pytest.mark.large
@pytest.mark.only("fallback", "cpu", "cuda")
@pytest.mark.parametrize("kind", DATA)
def test_awkward_data_in_a_bank_large_enough_to_prune(device, kind):
    data = DATA[kind](20_045, 200)
    queries = torch.cat([data[:45], data[:5] * 1.5, data[:5].flip(1)])
    check_knn(data[45:], queries, [1, 300], device)
    check_knn(data[45:], queries[-1:], [10], device)


@pytest.mark.only("cpu")
def test_a_threshold_that_was_guessed_too_low_is_noticed(device, backend):
    """Scales that are 10% off, with errors that admit it, put true distances at the ends of their intervals."""
    from trajkern.ops.knn.index import build_index

    rows = draw(1, 96) + 0.2 * draw(3000, 96, seed=1)
    rows, queries = torch.cat([rows, -rows]), 2.5 * rows[:9]
    index = build_index(rows, backend)
    scale, error, reach = index.stats[:, -96:].split(32, 1)
    scale *= torch.tensor([1.1, 0.9]).repeat(16)
    error += 0.1 * reach
    reach *= 1.1
    bank = KnnBank.from_state_dict({"rows": rows} | {f"index.{name}": part for name, part in index._asdict().items()})
    assert_relative(bank.topk(queries, 20)[0], squared_distances(rows, queries).sort().values[:, :20], 2e-5)


@given(count=st.integers(1, 700), width=st.integers(1, 150), queries=st.integers(1, 9), share=st.floats(0, 1))
def test_any_size(device, count, width, queries, share):
    check_knn(draw(count, width), draw(queries, width, seed=1), [max(1, round(share * count))], device)


@pytest.mark.parametrize(("queries", "width"), [(1, 2048), (3, 777), (131, 20)])
def test_each_query_tile(device, queries, width):
    check_knn(draw(290, width), draw(queries, width, seed=1), [3], device)


@pytest.mark.large
def test_rows_wide_enough_to_overflow_a_careless_integer_sum(device):
    if device.type == "cuda":
        pytest.skip("wider than the CUDA kernel takes")
    rows = draw(40, 140_000).sign()
    check_knn(rows, rows[:2] + 0.5, [3], device)


def test_a_row_is_exactly_zero_from_itself(device):
    rows = (1e4 + draw(64, 8)).to(device)
    distances, indices = KnnBank(rows).topk(rows, 2)
    assert distances[:, 0].eq(0).all()
    assert distances[:, 1].gt(0).all()
    assert indices[:, 0].tolist() == list(range(64))


def test_the_nearer_row_wins_far_from_the_origin(device):
    rows = 4e6 + torch.tensor([[900.0, 0, 0], [7, 0, 0], [-8e6, 0, 0]], device=device)
    distances, indices = KnnBank(rows).topk(torch.full((1, 3), 4e6, device=device), 1)
    assert (distances.item(), indices.item()) == (49, 1)


def test_k_as_large_as_the_bank(device):
    check_knn(draw(5000, 8), draw(2, 8, seed=1), [4096, 5000], device)


@pytest.mark.large
def test_every_k_up_to_the_size_of_the_bank(device):
    check_knn(draw(270, 8), draw(2, 8, seed=1), range(1, 271), device)


@pytest.mark.parametrize(
    ("count", "copies"),
    [(3000, range(5, 3000, 3)), pytest.param(5000, range(5, 5 + 4097), marks=pytest.mark.large)],
    ids=["scattered", "k = 4096"],
)
def test_ties_go_to_the_lower_index(device, count, copies):
    rows, copies = draw(count, 16), torch.tensor(copies)
    rows[copies] = rows[5].clone()
    distances, indices = KnnBank(rows.to(device)).topk(rows[5:6].to(device), len(copies) - 1)
    assert distances.eq(0).all()
    assert indices[0].tolist() == copies[:-1].tolist()


def test_a_bank_sorted_from_far_to_near(device):
    rows = draw(2500, 12) * torch.linspace(50, 1, 2500)[:, None]
    check_knn(rows, draw(5, 12, seed=1), [20], device)


@pytest.mark.parametrize("count", [3, 9])
def test_a_query_that_is_not_finite_affects_no_other(device, count):
    bank, queries = KnnBank(draw(400, 20).to(device)), draw(count, 20, seed=1).to(device)
    clean = bank.topk(queries, 4)
    queries[0, 3], queries[2, 19] = math.nan, -math.inf
    distances, indices = bank.topk(queries, 4)
    good = [i for i in range(count) if i not in (0, 2)]
    assert distances[[0, 2]].isnan().all()
    assert indices[[0, 2]].eq(-1).all()
    assert bank.kth_distance(queries, 4).isnan().tolist() == [i not in good for i in range(count)]
    assert torch.equal(distances[good], clean[0][good])
    assert torch.equal(indices[good], clean[1][good])


def test_distances_that_overflow_are_infinite(device):
    rows = torch.tensor([[3e38, -3e38], [1, 0], [-3e38, 3e38], [0, 2]], device=device)
    distances, indices = KnnBank(rows).topk(torch.tensor([[0, 0], [3e38, -3e38]], device=device), 4)
    assert distances.tolist() == [[1, 4, math.inf, math.inf], [0, math.inf, math.inf, math.inf]]
    assert indices.tolist() == [[1, 3, 0, 2], [0, 1, 2, 3]]


def test_float64_keeps_differences_that_float32_would_lose(device):
    data = 1e9 + draw(303, 10, dtype=torch.float64)
    check_knn(data[3:], data[:3], [5], device)


@pytest.mark.large
def test_a_batch_of_50_000(device):
    rows, queries = draw(300, 16), draw(50_000, 16, seed=1)
    distances = KnnBank(rows.to(device)).kth_distance(queries.to(device), 5)
    assert_relative(distances[::499], squared_distances(rows, queries[::499]).kthvalue(5).values, 2e-5)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.only("cpu", "cuda")
def test_a_bank_of_more_than_two_to_the_31_elements(device):
    count, width = 2**20 + 300, 2048
    rows = draw(2**12, width).to(device, torch.float16).repeat(257, 1)[:count]
    rows[-3:] += 1
    queries = rows[-3:].float().repeat(2, 1)
    bank = KnnBank(rows)
    for part in (queries[:1], queries):
        distances, indices = bank.topk(part, 1)
        assert distances.eq(0).all()
        assert indices[:, 0].tolist() == (2 * list(range(count - 3, count)))[: len(part)]
