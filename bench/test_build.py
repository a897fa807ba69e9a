"""Building a bank and searching it once, and searching by the other metrics, beside the peers."""

from functools import lru_cache

import peers
import pytest
import torch
import workloads
from threadpoolctl import threadpool_limits
from torch.nn.functional import normalize

from trajkern import ops

CONTENDERS = {
    "trajkern": lambda rows, k: lambda queries: ops.KnnBank(rows).kth_distance(queries, k),
    "faiss": peers.faiss_knn,
    "NumPy": peers.numpy_knn,
    "eager": peers.torch_knn,
}


@lru_cache(maxsize=1)
def workload(count, width, query_count):
    features = workloads.Features(width)
    rows, queries = features.rows(count), features.queries(query_count)
    return rows, queries, ops.KnnBank(rows).kth_distance(queries, 1)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(("count", "width", "query_count"), [(2000, 512, 500), (100_000, 384, 1000)])
def test_build_and_search_once(race, count, width, query_count, contender):
    rows, queries, expected = workload(count, width, query_count)
    work = f"Build a bank and search it once, {count:,} × {width:,}, k = 1, {query_count:,} queries"
    with threadpool_limits(torch.get_num_threads()):
        race(work, contender, lambda part: CONTENDERS[contender](rows, 1)(part), [(queries,)], expected)


def faiss_products(rows, metric):
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add((normalize(rows) if metric == "cosine" else rows).numpy())
    if metric == "ip":
        return lambda queries: index.search(queries.numpy(), 10)[0]
    return lambda queries: 1 - index.search(normalize(queries).numpy(), 10)[0]


def torch_products(rows, metric):
    if metric == "ip":
        return lambda queries: (queries @ rows.T).topk(10).values
    units = normalize(rows)
    return lambda queries: 1 - (normalize(queries) @ units.T).topk(10).values


@lru_cache(maxsize=1)
def bank_by(metric):
    rows, queries, _ = workload(100_000, 384, 1000)
    return ops.KnnBank(rows * (0.3 * workloads.noise(len(rows), 1)).exp(), metric).pack(), queries[:500]


@pytest.mark.parametrize("contender", ["trajkern", "faiss", "eager"])
@pytest.mark.parametrize("metric", ["cosine", "ip"])
def test_other_metrics(race, metric, contender):
    bank, queries = bank_by(metric)
    peer = {"faiss": faiss_products, "eager": torch_products}.get(contender)
    run = peer(bank.rows, metric) if peer else lambda part: bank.topk(part, 10)[0]
    race(
        f"kNN by {metric}, 100,000 × 384, k = 10, 500 queries", contender, run, [(queries,)], bank.topk(queries, 10)[0]
    )
