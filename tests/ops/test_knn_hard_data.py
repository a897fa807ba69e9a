"""Data on which the CPU's int8 filter decides little, or its 16-bit sums are as large as they can be."""

import pytest
import torch
from torch.nn.functional import normalize

from trajkern import ops

pytestmark = pytest.mark.only("cpu")


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def hard_case(name, width):
    rows, queries = normalize(noise(4500, width, seed=0)), normalize(noise(14, width, seed=1))
    if name == "tight clusters":
        return queries[torch.arange(4500) % 3] + 1e-5 * rows, queries[torch.arange(14) % 3] + 1e-5 * rows[:14].flip(1)
    if name == "equal rows":
        return rows[:2].repeat(2250, 1), queries
    if name == "runs of equal rows":
        return rows[:3].repeat_interleave(1500, 0), queries
    if name == "one huge row":
        rows[7] *= 1e5
        return rows, queries
    # Ordinary queries stay among the others, so that one call takes every path.
    queries[::2] *= {"zero queries": 0, "long queries": 1e3, "huge queries": 1e7}[name]
    return rows, queries


@pytest.mark.parametrize("width", [37, 160])
@pytest.mark.parametrize(
    "name",
    [
        "tight clusters",
        "equal rows",
        "runs of equal rows",
        "one huge row",
        "zero queries",
        "long queries",
        "huge queries",
    ],
)
def test_the_answers_are_those_of_measuring_every_row(device, name, width):
    rows, queries = hard_case(name, width)
    bank = ops.KnnBank(rows).pack()
    every, order = bank.topk(queries, len(rows))
    exact = (queries.double()[:, None] - rows.double()).square().sum(2)
    torch.testing.assert_close(every.double(), exact.gather(1, order), rtol=2e-5, atol=0)
    for k in (1, 2, 30):
        distances, indices = bank.topk(queries, k)
        assert torch.equal(distances, every[:, :k])
        assert torch.equal(indices, order[:, :k])
        assert torch.equal(bank.topk(queries[:1], k)[1], order[:1, :k])
        assert torch.equal(bank.kth_distance(queries, k), every[:, k - 1])
        radius = every[1, k - 1].item()
        assert torch.equal(bank.kth_distance(queries, k, at_most=radius), every[:, k - 1].clamp_max(radius))


@pytest.mark.parametrize("width", [16, 48, 64, 512])
def test_a_query_that_matches_a_row_in_every_sign_does_not_overflow(device, width):
    # The rotation turns a row with one entry into codes that all have the largest size.
    axes = torch.cat([torch.eye(width), -torch.eye(width)])
    rows = torch.cat([axes, 0.01 * axes.repeat(1024 // width, 1)])
    distances, indices = ops.KnnBank(rows).topk(axes, 1)
    assert torch.equal(indices[:, 0], torch.arange(2 * width))
    assert not distances.any()
