"""The paths that only the CUDA kernels have, on a GPU and under emulation."""

import math

import pytest
import torch
from oracles import (
    DATA,
    assert_relative,
    check_knn,
    check_linear_surprise,
    check_mahalanobis,
    check_surprise,
    draw,
    gaussian,
    linear_predictor,
    mahalanobis_distances,
    predictor,
    squared_distances,
    surprise_on,
)

from trajkern import ops
from trajkern.ops import backend as backends

pytestmark = pytest.mark.only("cuda", "emulated")


def test_every_tile_shape_of_surprise(device):
    from trajkern.ops import _cuda

    model = predictor(3, 4, 150, 70)
    op = surprise_on(device, model)
    for op._kernel(device).tile in range(_cuda.TILE_COUNT):
        check_surprise(model, draw(47, 4, 150), device, op)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_surprise_in_stages_around_cublas(device, monkeypatch, dtype):
    from trajkern.ops.surprise import cuda as surprise_cuda

    monkeypatch.setattr(surprise_cuda, "MAX_FUSED_ROWS", 0)
    model, states = predictor(3, 4, 150, 70), draw(11, 4, 150, dtype=dtype)
    op = surprise_on(device, model)
    with torch.autocast(device.type, torch.bfloat16):
        check_surprise(model, states, device, op)
    terms = op(states[:3].to(device), torch.tensor([0, 3, -1], device=device))
    assert terms.isnan().all(1).tolist() == terms.isnan().any(1).tolist() == [False, True, True]


def test_every_tile_shape_of_linear_surprise(device):
    model = linear_predictor(3, [150, 70, 1, 20])
    op = ops.LinearSurprise(**model).to(device)
    for tile in op._kernel(device).tiles:
        op._kernel(device).tile = tile
        check_linear_surprise(model, draw(131, 241), device, op)


def test_every_tile_shape_of_mahalanobis(device):
    from trajkern.ops import _cuda

    means, covariance = gaussian(draw(500, 150), 70)
    op = ops.Mahalanobis(means, covariance).to(device)
    for op._kernel(device).tile in range(_cuda.TILE_COUNT):
        check_mahalanobis(means, covariance, draw(131, 150, seed=1), device, op)


@pytest.mark.parametrize(("classes", "width", "batch"), [(130, 270, 9), (3, 530, 32)])
def test_small_batches_of_mahalanobis_over_several_parts(device, classes, width, batch):
    rows = draw(1500, width)
    (means, covariance), x = gaussian(rows, classes), draw(batch, width, seed=1)
    op = ops.Mahalanobis(means, covariance, background=(means[1], 2 * covariance)).to(device)
    distances, _, background = op.nearest_and_background(x.to(device))
    exact = mahalanobis_distances(means, covariance, x)
    assert_relative(distances, exact.amin(1), 1e-5)
    assert_relative(background, exact[:, 1] / 2, 1e-5)


@pytest.mark.parametrize("decades", [0, 3])
def test_small_batches_of_mahalanobis_stay_accurate_near_a_mean(device, decades):
    rotation = torch.linalg.qr(draw(40, 40, dtype=torch.float64)).Q
    shape = torch.logspace(0, -decades, 40)[:, None] * rotation
    means = 30 * draw(5, 40, dtype=torch.float64) @ shape
    x = means[torch.arange(14) % 5] + torch.logspace(1, -5.5, 14)[:, None] * draw(14, 40, dtype=torch.float64) @ shape
    op = ops.Mahalanobis(means, shape.T @ shape).to(device)
    op._kernel(device)._max_small_batch = op._kernel(device)._native.max_small_batch()
    assert_relative(op.nearest(x.to(device))[0], mahalanobis_distances(means, shape.T @ shape, x).amin(1), 3e-4)


@pytest.mark.parametrize("width", [3, 8])
def test_small_batches_of_mahalanobis_stay_accurate_with_one_thin_direction(device, width):
    for seed in range(10):
        rotation = torch.linalg.qr(draw(width, width, seed=seed, dtype=torch.float64)).Q
        shape = torch.tensor([3e-4] + (width - 1) * [1.0])[:, None] * rotation
        means = 3 * draw(10, width, seed=100 + seed, dtype=torch.float64) @ shape
        x = means[torch.arange(16) % 10] + draw(16, width, seed=200 + seed, dtype=torch.float64) @ shape
        op = ops.Mahalanobis(means, shape.T @ shape).to(device)
        op._kernel(device)._max_small_batch = op._kernel(device)._native.max_small_batch()  # it must hold if it is used
        assert_relative(op.nearest(x.to(device))[0], mahalanobis_distances(means, shape.T @ shape, x).amin(1), 3e-4)


def test_every_tile_shape_of_knn(device):
    rows, queries = draw(300, 150).to(device), draw(21, 150, seed=1).to(device)
    bank = ops.KnnBank(rows)
    kernel = bank._kernel(device)
    for tile in kernel.tiles:
        kernel.tile = tile
        assert_relative(bank.kth_distance(queries, 7), squared_distances(rows, queries).kthvalue(7).values, 2e-5)


def test_more_queries_than_the_largest_tile_holds(device):
    rows, queries = draw(140, 5), draw(261, 5, seed=1)
    bank = ops.KnnBank(rows.to(device))
    kernel = bank._kernel(device)
    queries[:125] = queries[131:250] = math.nan  # which the emulator is done with quickly
    kernel.tile = kernel.tiles[-1]
    distances, expected = bank.kth_distance(queries.to(device), 2), squared_distances(rows, queries).kthvalue(2)
    torch.testing.assert_close(distances.cpu().double(), expected.values, rtol=2e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("bank_type", [torch.float32, torch.float64])
@pytest.mark.parametrize("query_type", [torch.float32, torch.float64])
def test_the_full_scan_gives_the_same_bits_as_the_filter(device, monkeypatch, bank_type, query_type):
    from trajkern.ops.knn import cuda as knn_cuda

    bank = ops.KnnBank(draw(333, 36, dtype=bank_type).to(device))
    queries = draw(6, 36, seed=1, dtype=query_type).to(device)
    queries[2, 0] = math.inf
    filtered = bank.topk(queries, 9)
    monkeypatch.setattr(knn_cuda.CudaKnn, "plan", lambda self, queries, k: (queries, 100))
    counter = bank._kernel(device).overflowed = torch.zeros(1, dtype=torch.int32, device=device)
    torch.testing.assert_close(bank.topk(queries, 9), filtered, rtol=0, atol=0, equal_nan=True)
    assert counter.item() == 5


@pytest.mark.parametrize("kind", ["normal", "two tight groups", "few values"])
@pytest.mark.parametrize("count", [2, 7])
def test_more_candidates_than_fit(device, monkeypatch, kind, count):
    from trajkern.ops.knn import cuda as knn_cuda

    monkeypatch.setattr(knn_cuda.CudaKnn, "plan", lambda self, queries, k: (5, k + 129))
    data = DATA[kind](900 + count, 6)
    check_knn(data[count:], data[:count], [10], device)


@pytest.mark.parametrize("name", backends.OPS)
def test_the_self_check_passes(device, name):
    from trajkern.ops import self_check

    assert self_check.failure.__wrapped__(name, device) is None


def test_the_fallback_takes_over_from_a_kernel_that_fails_its_self_check(device, monkeypatch):
    from trajkern.ops import self_check
    from trajkern.ops.knn import cuda as knn_cuda

    right = knn_cuda.CudaKnn.__call__
    monkeypatch.setattr(knn_cuda.CudaKnn, "__call__", lambda self, *call: (right(self, *call)[0] + 1, None))
    monkeypatch.setattr(self_check, "failure", self_check.failure.__wrapped__)
    monkeypatch.setattr(backends, "OPS", ("knn",))
    monkeypatch.setattr(backends.cuda_support, "obstacle_on", lambda device: None)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(backends, "_pack_for_cpu", lambda name, state, _: backends._pack_for_cuda(name, state, device))

    monkeypatch.delenv(backends.VARIABLE, raising=False)
    with pytest.warns(RuntimeWarning, match="torch fallback .* failed its self-check"):
        check_knn(draw(50, 8), draw(2, 8, seed=1), [3], device)
    assert "torch fallback runs for knn" in backends._describe_gpu(device)

    monkeypatch.setattr(backends, "_forced", lambda: "cuda")
    with pytest.raises(RuntimeError, match=r"TRAJKERN_BACKEND=cuda, but .* failed its self-check"):
        ops.KnnBank(draw(50, 8).to(device))


def test_a_cuda_error_becomes_an_exception(device, monkeypatch):
    from trajkern.ops import cuda
    from trajkern.ops.knn import cuda as knn_cuda

    with monkeypatch.context() as patch:
        patch.setattr(cuda, "device_index", lambda tensor: 99)
        # Only the launcher may see that index: torch checks it too, in some versions by a failed assertion.
        patch.setattr(cuda, "current_stream", lambda index: 0)
        with pytest.raises(RuntimeError, match=r"CUDA error in a trajkern kernel: invalid device ordinal"):
            knn_cuda.CudaKnn(draw(50, 8).to(device))
    assert torch.ones(2, device=device).sum() == 2
    check_knn(draw(50, 8), draw(2, 8, seed=1), [3], device)
