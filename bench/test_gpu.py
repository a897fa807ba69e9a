"""The CUDA kernels beside their peers. A time is the wall time of calls queued back to back, Python included."""

import peers
import pytest
import torch
import workloads

from trajkern import ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BANK_ROWS, WIDTH = 1_281_167, 2048
BATCHES = [1, 8, 32, 1024]
FUSED_CONTENDERS = ["trajkern", "trajkern in a graph", "eager", "torch.compile", "torch.compile with graphs"]
BUDGET = 0.3


@pytest.fixture(scope="module")
def features():
    return workloads.Features(WIDTH, "cuda")


@pytest.fixture(scope="module")
def bank(features):
    room = (torch.cuda.mem_get_info()[0] - (8 << 30)) // (10 * WIDTH)
    if room <= 0:
        pytest.skip("too little free GPU memory")
    return ops.KnnBank(features.rows(min(BANK_ROWS, room)))


@pytest.fixture(scope="module")
def queries(features):
    return features.queries(1024)


@pytest.mark.parametrize("contender", ["trajkern", "eager", "torch.compile", "faiss", "cuVS"])
@pytest.mark.parametrize("count", [1, 1024])
@pytest.mark.parametrize("k", [50, 1000])
def test_knn(race, bank, queries, k, count, contender):
    if contender == "trajkern":
        run = lambda part: bank.kth_distance(part, k)  # noqa: E731
    elif contender == "faiss":
        if not hasattr(pytest.importorskip("faiss"), "StandardGpuResources"):
            pytest.skip("this faiss has no GPU support")
        run = peers.faiss_knn(bank.rows, k)
    elif contender == "cuVS":
        pytest.importorskip("cuvs")
        run = peers.cuvs_knn(bank.rows, k)
    else:
        run = peers.torch_knn(bank.rows, k, contender == "torch.compile")
    calls = [(part,) for part in queries.split(count)[:16]]
    work = f"kNN, {len(bank):,} × {WIDTH:,}, k = {k:,}, {count:,} {'query' if count == 1 else 'queries'}"
    race(work, contender, run, calls, bank.kth_distance(*calls[0], k), budget=BUDGET)


def graphed(run, arguments):
    """Replays `run` on fixed buffers, as when it is captured together with the model."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(*arguments)
    return lambda *_: graph.replay() or result


def race_fused(race, work, contender, ours, eager, arguments):
    run = {
        "trajkern": lambda: ours,
        "trajkern in a graph": lambda: graphed(ours, arguments),
        "eager": lambda: eager,
        "torch.compile": lambda: peers.compiled(eager),
        "torch.compile with graphs": lambda: peers.compiled(eager, "reduce-overhead"),
    }[contender]()
    race(work, contender, run, 50 * [arguments], ours(*arguments), budget=BUDGET)


@pytest.fixture(scope="module")
def mahalanobis(features):
    gaussian = features.gaussian()
    op = ops.Mahalanobis(*gaussian)
    return lambda x: op.nearest(x)[0], peers.torch_mahalanobis(*gaussian)


@pytest.mark.parametrize("contender", FUSED_CONTENDERS)
@pytest.mark.parametrize("batch", BATCHES)
def test_mahalanobis(race, mahalanobis, queries, batch, contender):
    work = f"Mahalanobis, 1,000 classes, D = {WIDTH:,}, batch {batch:,}"
    race_fused(race, work, contender, *mahalanobis, (queries[:batch],))


@pytest.mark.parametrize("contender", FUSED_CONTENDERS)
@pytest.mark.parametrize("batch", BATCHES)
def test_surprise(race, batch, contender):
    model = workloads.predictor("cuda")
    work = f"Surprise, L = 12, D = 768, H = 512, batch {batch:,}"
    race_fused(race, work, contender, ops.Surprise(**model), peers.torch_surprise(model), workloads.paths(model, batch))
