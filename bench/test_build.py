"""Building a bank and searching it once, beside peers that build their own form of it."""

from functools import lru_cache

import peers
import pytest
import torch
import workloads
from threadpoolctl import threadpool_limits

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
