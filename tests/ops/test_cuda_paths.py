"""The paths that only the CUDA kernels have, on a GPU and under emulation."""

import pytest
import torch
from oracles import DATA, check_knn, check_mahalanobis, check_surprise, draw, gaussian, predictor, surprise_on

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
    from trajkern.ops import cuda

    monkeypatch.setattr(cuda, "MAX_FUSED_ROWS", 0)
    model, states = predictor(3, 4, 150, 70), draw(11, 4, 150, dtype=dtype)
    op = surprise_on(device, model)
    with torch.autocast(device.type, torch.bfloat16):
        check_surprise(model, states, device, op)
    terms = op(states[:3].to(device), torch.tensor([0, 3, -1], device=device))
    assert terms.isnan().all(1).tolist() == terms.isnan().any(1).tolist() == [False, True, True]


def test_every_tile_shape_of_mahalanobis(device):
    from trajkern.ops import _cuda

    means, covariance = gaussian(draw(500, 150), 70)
    op = ops.Mahalanobis(means, covariance).to(device)
    for op._kernel(device).tile in range(_cuda.TILE_COUNT):
        check_mahalanobis(means, covariance, draw(131, 150, seed=1), device, op)


@pytest.mark.parametrize("kind", ["normal", "two tight groups", "few values"])
@pytest.mark.parametrize("count", [2, 7])
def test_more_candidates_than_fit(device, monkeypatch, kind, count):
    from trajkern.ops import cuda

    monkeypatch.setattr(cuda.knn, "plan", lambda self, queries, k: (5, k + 129))
    data = DATA[kind](900 + count, 6)
    check_knn(data[count:], data[:count], [10], device)


@pytest.mark.parametrize("name", backends.OPS)
def test_the_self_check_passes(device, name):
    from trajkern.ops import self_check

    assert self_check.failure.__wrapped__(name, device) is None


def test_the_fallback_takes_over_from_a_kernel_that_fails_its_self_check(device, monkeypatch):
    from trajkern.ops import cuda, self_check

    right = cuda.knn.__call__
    monkeypatch.setattr(cuda.knn, "__call__", lambda self, *call: tuple(part + 1 for part in right(self, *call)))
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

    with monkeypatch.context() as patch:
        patch.setattr(cuda, "device_index", lambda tensor: 99)
        with pytest.raises(RuntimeError, match=r"CUDA error .* invalid device ordinal"):
            cuda.knn(draw(50, 8).to(device))
    assert torch.ones(2, device=device).sum() == 2
    check_knn(draw(50, 8), draw(2, 8, seed=1), [3], device)
