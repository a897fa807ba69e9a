"""The torch fallback's kNN search beside plain `matmul` and `topk`, on the CPU. The target is 0.8× their speed."""

from functools import lru_cache

import peers
import pytest
import workloads

from trajkern import ops

SINGLE_CALLS = 8


@pytest.fixture(autouse=True)
def fallback(monkeypatch):
    monkeypatch.setenv(ops.backend.VARIABLE, "fallback")


@lru_cache(maxsize=1)
def bank_and_queries(count, width):
    features = workloads.Features(width)
    return ops.KnnBank(features.rows(count)), features.queries(256)


@pytest.mark.parametrize("contender", ["trajkern", "eager"])
@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("k", [50, 1000])
@pytest.mark.parametrize("method", ["kth_distance", "topk"])
@pytest.mark.parametrize(("rows", "width"), [(200_000, 768), (100_000, 2048), (1_281_167, 512)])
def test_knn(race, rows, width, method, k, count, contender):
    bank, queries = bank_and_queries(rows, width)
    if method == "topk":
        runs = {"trajkern": lambda part: bank.topk(part, k)[0], "eager": peers.torch_topk(bank.rows, k)}
    else:
        runs = {"trajkern": lambda part: bank.kth_distance(part, k), "eager": peers.torch_knn(bank.rows, k)}
    calls = [(part,) for part in queries.split(count)[:SINGLE_CALLS]]
    work = f"Fallback `{method}`, {rows:,} × {width:,}, k = {k:,}, {count} {'query' if count == 1 else 'queries'}"
    race(work, contender, runs[contender], calls, runs["trajkern"](*calls[0]) if contender == "eager" else None)
