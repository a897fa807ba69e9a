"""kNN on data that defeats its filter, beside a plain search."""

from functools import lru_cache

import peers
import pytest
import torch
import workloads
from threadpoolctl import threadpool_limits
from torch.nn.functional import normalize

from trajkern import ops

ROWS, WIDTH, QUERIES, K = 100_000, 512, 200, 50
KINDS = ("3 tight clusters", "equal rows", "one row times 1e5", "zero queries", "tiny queries", "queries times 1e4")
PEERS = {"faiss": peers.faiss_knn, "NumPy": peers.numpy_knn, "eager": peers.torch_knn}


@lru_cache(maxsize=1)
def workload(kind):
    features = workloads.Features(WIDTH)
    rows, queries = features.rows(ROWS), features.queries(QUERIES)
    if kind == "3 tight clusters":
        both = normalize(rows[torch.arange(ROWS + QUERIES) % 3] + 1e-4 * workloads.noise(ROWS + QUERIES, WIDTH))
        rows, queries = both[:ROWS], both[ROWS:]
    elif kind == "equal rows":
        rows = rows[:1].repeat(ROWS, 1)
    elif kind == "one row times 1e5":
        rows[0] *= 1e5
    else:
        queries *= {"zero queries": 0, "tiny queries": 1e-9, "queries times 1e4": 1e4}[kind]
    exact = torch.cdist(queries.double(), rows.double()).square().kthvalue(K).values.float()
    return ops.KnnBank(rows).pack(), queries, exact


@pytest.mark.parametrize("contender", ["trajkern", *PEERS])
@pytest.mark.parametrize("count", [QUERIES, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_knn_cliffs(race, kind, count, contender):
    bank, queries, exact = workload(kind)
    ours = contender == "trajkern"
    run = (lambda part: bank.kth_distance(part, K)) if ours else PEERS[contender](bank.rows, K)
    work = f"kNN with {kind}, {ROWS:,} × {WIDTH}, k = {K}, {count} {'query' if count == 1 else 'queries'}"
    calls = [(part,) for part in queries.split(count)[:4]]
    with threadpool_limits(torch.get_num_threads()):
        # The peers' float32 cancels in tight clusters, and they are timed although they are wrong.
        race(work, contender, run, calls, exact[:count] if ours else None, tolerance=2e-5, budget=0.3)
