"""The CPU kernels beside their peers, on torch's thread count. Every peer's answer is compared with ours."""

from functools import lru_cache
from importlib.util import find_spec

import peers
import pytest
import torch
import workloads
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits
from torch.nn.functional import normalize

from trajkern import ops

KNN_PEERS = {
    "faiss": peers.faiss_knn,
    "Panorama": peers.panorama_knn,
    "NumPy": peers.numpy_knn,
    "eager": peers.torch_knn,
    "torch.compile": lambda rows, k: peers.torch_knn(rows, k, compile_=True),
    "pytorch-ood": peers.pytorch_ood_knn,
}
MAHALANOBIS_PEERS = {
    "NumPy": peers.numpy_mahalanobis,
    "eager": peers.torch_mahalanobis,
    "torch.compile": lambda *gaussian: peers.compiled(peers.torch_mahalanobis(*gaussian)),
    "pytorch-ood": peers.pytorch_ood_mahalanobis,
}
SURPRISE_PEERS = {
    "NumPy": peers.numpy_surprise,
    "eager": peers.torch_surprise,
    "torch.compile": lambda model: peers.compiled(peers.torch_surprise(model)),
}
SINGLE_CALLS = 8


@pytest.fixture(autouse=True)
def same_threads(contender):
    if contender == "pytorch-ood" and not find_spec("pytorch_ood"):
        pytest.skip("pytorch-ood is not installed")
    with threadpool_limits(torch.get_num_threads()):
        yield


@lru_cache(maxsize=1)
def synthetic_bank(kind, count, width):
    if kind == "isotropic":
        return ops.KnnBank(workloads.noise(count, width)).pack(), workloads.noise(500, width, seed=1)
    features = workloads.Features(width)
    return ops.KnnBank(features.rows(count)).pack(), features.queries(500)


def race_knn(race, name, contender, bank, queries, k, count):
    run = (lambda part: bank.kth_distance(part, k)) if contender == "trajkern" else KNN_PEERS[contender](bank.rows, k)
    calls = [(part,) for part in queries.split(count)[: SINGLE_CALLS if count == 1 else 1]]
    sizes = f"{len(bank):,} × {bank.rows.shape[1]:,}, k = {k:,}, {count} {'query' if count == 1 else 'queries'}"
    cost = {"memory": bank.rows.numel()} if count == 1 else {"int8": 2 * count * bank.rows.numel()}
    race(f"{name}, {sizes}", contender, run, calls, bank.kth_distance(*calls[0], k), cost=cost)


@pytest.mark.parametrize("contender", ["trajkern", *KNN_PEERS])
@pytest.mark.parametrize(
    ("kind", "rows", "width", "k", "count"),
    [
        ("clustered", 200_000, 768, 50, 500),
        ("clustered", 200_000, 768, 50, 1),
        ("clustered", 100_000, 2048, 1000, 300),
        ("isotropic", 200_000, 768, 50, 500),
        ("isotropic", 200_000, 768, 50, 1),
    ],
)
def test_knn(race, kind, rows, width, k, count, contender):
    name = "kNN" if kind == "clustered" else "kNN on isotropic noise"
    race_knn(race, name, contender, *synthetic_bank(kind, rows, width), k, count)


def real_bank(prefix):
    """Both CIFARs' training features. Queries alternate between CIFAR-10 and the far OOD sets."""

    def features(*names):
        return normalize(torch.cat([load_file(f"{prefix}-{name}.safetensors")["features"] for name in names]))

    far = features("mnist_test", "fashion_mnist_test", "textures32_test")[::6]
    queries = torch.stack([features("cifar10_test")[::4], far], 1).flatten(0, 1)
    return ops.KnnBank(features("cifar10_train", "cifar100_train")).pack(), queries


@pytest.fixture(params=["resnet18", "resnet50", "dinov2"], scope="module")
def real(request):
    cache = request.config.getoption("activations")
    found = sorted(cache.glob(f"{request.param}-*-cifar10_train.safetensors")) if cache else []
    if not found:
        pytest.skip(f"needs --activations, with {request.param}'s")
    return request.param, *real_bank(str(found[0]).removesuffix("-cifar10_train.safetensors"))


@pytest.mark.parametrize("contender", ["trajkern", "faiss", "Panorama", "NumPy", "eager"])
@pytest.mark.parametrize("count", [500, 1])
def test_knn_on_real_features(race, real, count, contender):
    model, bank, queries = real
    race_knn(race, f"kNN on {model} features", contender, bank, queries, 50, count)


@pytest.mark.parametrize("contender", ["trajkern", "without at_most"])
@pytest.mark.parametrize("count", [500, 1])
@pytest.mark.parametrize("share", [0.5, 0.99])
def test_at_most_on_real_features(race, real, share, count, contender):
    """The far queries, with the radius within which this share of the ID queries has its nearest row."""
    model, bank, queries = real
    radius = bank.kth_distance(queries[::2], 1).quantile(share).item()
    far = queries[1::2].contiguous()
    options = {"at_most": radius} if contender == "trajkern" else {}
    work = f"at_most, {model} features, k = 1, a radius that holds {share:.0%} of ID, {min(count, len(far))} far"
    race(work, contender, lambda part: bank.kth_distance(part, 1, **options), [(x,) for x in far.split(count)[:8]])


@pytest.fixture(scope="module")
def gaussian():
    features = workloads.Features(2048)
    moments = features.gaussian()
    return moments, ops.Mahalanobis(*moments), features.queries(1024)


@pytest.mark.parametrize("contender", ["trajkern", *MAHALANOBIS_PEERS])
@pytest.mark.parametrize("batch", [1024, 1])
def test_mahalanobis(race, gaussian, batch, contender):
    if contender == "pytorch-ood" and batch > 1:
        pytest.skip("one call takes a minute")
    moments, op, x = gaussian
    run = (lambda part: op.nearest(part)[0]) if contender == "trajkern" else MAHALANOBIS_PEERS[contender](*moments)
    calls = [(part,) for part in x.split(batch)[:SINGLE_CALLS]]
    triangle, means = 2048**2 // 2, 1000 * 2048
    cost = (
        {"cache": 4 * triangle + means} if batch == 1 else {"float32": 2 * batch * triangle, "int8": 2 * batch * means}
    )
    work = f"Mahalanobis, 1,000 classes, D = 2,048, batch {batch:,}"
    race(work, contender, run, calls, op.nearest(*calls[0])[0], cost=cost)


@pytest.mark.parametrize("contender", ["trajkern", "trajkern in bfloat16", *SURPRISE_PEERS])
@pytest.mark.parametrize("batch", [256, 1])
def test_surprise(race, batch, contender):
    model = workloads.predictor()
    call, rounds = workloads.paths(model, batch), "bfloat16" in contender
    run = SURPRISE_PEERS[contender](model) if contender in SURPRISE_PEERS else ops.Surprise(**model, bfloat16=rounds)
    work = f"Surprise, L = 12, D = 768, H = 512, batch {batch}"
    cost = {"bfloat16" if rounds else "float32": 4 * batch * 11 * 768 * 512}
    race(work, contender, run, [call], ops.Surprise(**model)(*call), tolerance=5e-3 if rounds else 1e-3, cost=cost)


@pytest.mark.parametrize("contender", ["trajkern", "eager", "torch.compile"])
@pytest.mark.parametrize("batch", [256, 1])
def test_linear_surprise(race, batch, contender):
    model = workloads.linear_predictor()
    op, eager, call = ops.LinearSurprise(**model), peers.torch_linear_surprise(model), workloads.paths(model, batch)
    run = peers.compiled(eager) if contender == "torch.compile" else {"trajkern": op, "eager": eager}[contender]
    work = f"Linear surprise, L = 16, D = 256, batch {batch}"
    race(work, contender, run, [call], op(*call), cost={"float32": 2 * batch * 15 * 256 * 256})


@pytest.mark.parametrize("contender", ["trajkern", "eager"])
@pytest.mark.parametrize("batch", [5000, 1])
def test_fold_roots(race, batch, contender):
    # Positive, so that no folded column cancels and a relative tolerance suits them all.
    states = [workloads.noise(batch, width, seed=i).abs_() for i, width in enumerate(workloads.RESNET50_WIDTHS)]
    run = ops.fold_roots if contender == "trajkern" else peers.torch_fold_roots
    work = f"Folded roots of ResNet-50's 16 states, to 256 columns, batch {batch:,}"
    race(work, contender, run, [(states, 256)], ops.fold_roots(states, 256))
