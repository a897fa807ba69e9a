"""The CUDA kernels beside their peers. A time is the wall time of calls queued back to back, Python included."""

import peers
import pytest
import torch
from gpu_cases import BUDGET, run_once

from trajkern.ops.knn import fallback

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BATCHES = ["b1", "b8", "b32", "b1024"]
FUSED_CONTENDERS = ["trajkern", "trajkern in a graph", "eager", "torch.compile", "torch.compile with graphs"]
FALLBACK = "trajkern on the fallback"


def knn_contender(name, case, rows, k):
    if name == FALLBACK:
        search = fallback.pack(rows)
        return lambda queries: search(queries, k, True)[0][:, 0]
    if name == "faiss":
        if not hasattr(pytest.importorskip("faiss"), "StandardGpuResources"):
            pytest.skip("this faiss has no GPU support")
        return peers.faiss_knn(rows, k)
    if name == "cuVS":
        pytest.importorskip("cuvs")
        return peers.cuvs_knn(rows, k)
    return case.run if name == "trajkern" else peers.torch_knn(rows, k, name == "torch.compile")


@pytest.fixture
def race_knn(race, results, cases, sizes):
    def run(k, count, kind, contender):
        case = cases.knn(sizes.ks[k], sizes.batches[count], kind)
        search = knn_contender(contender, case, cases.bank.rows, sizes.ks[k])
        expected, full_scans = run_once(case)
        results.add_detail("Full scans", case.work, "trajkern", full_scans)
        race(case.work, contender, search, case.calls, expected, budget=BUDGET)

    return run


@pytest.mark.parametrize("contender", ["trajkern", "eager", "torch.compile", "faiss", "cuVS"])
@pytest.mark.parametrize("count", ["b1", "b1024"])
@pytest.mark.parametrize("k", ["k50", "k1000"])
def test_knn(race_knn, k, count, contender):
    race_knn(k, count, "half far", contender)


def graphed(run, arguments):
    """Replays `run` on fixed buffers, as when it is captured together with the model."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(*arguments)
    return lambda *_: graph.replay() or result


@pytest.mark.parametrize("contender", FUSED_CONTENDERS)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("op", ["mahalanobis", "surprise", "linear_surprise"])
def test_fused(race, cases, sizes, op, batch, contender):
    case = getattr(cases, op)(sizes.batches[batch])
    expected = case.run(*case.calls[0])
    run = {
        "trajkern": lambda: case.run,
        "trajkern in a graph": lambda: graphed(case.run, case.calls[0]),
        "eager": lambda: case.eager,
        "torch.compile": lambda: peers.compiled(case.eager),
        "torch.compile with graphs": lambda: peers.compiled(case.eager, "reduce-overhead"),
    }[contender]()
    race(case.work, contender, run, case.calls, expected, budget=BUDGET)


@pytest.mark.parametrize("contender", ["trajkern", "eager"])
@pytest.mark.parametrize("count", ["b1", "b1024"])
@pytest.mark.parametrize("kind", ["ID", "far", "one all-zero"])
def test_knn_by_kind_of_query(race_knn, kind, count, contender):
    race_knn("k1000", count, kind, contender)


@pytest.mark.parametrize("count", ["b1", "b1024"])
@pytest.mark.parametrize("k", ["k50", "k1000"])
def test_knn_on_the_fallback(race_knn, k, count):
    race_knn(k, count, "half far", FALLBACK)
