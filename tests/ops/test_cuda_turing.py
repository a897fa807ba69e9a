"""The kernels' code for sm_75, on an emulator that then refuses later instructions and more than 64 KB for a block."""

import math

import pytest
import torch
from emulated_gpu import emulated_gpu
from oracles import DATA, check_knn, check_mahalanobis, check_surprise, draw, gaussian, predictor, surprise_on

from trajkern import ops
from trajkern.ops import backend as backends

pytestmark = pytest.mark.only("emulated")


@pytest.fixture(autouse=True)
def turing(device):
    gpu = emulated_gpu()
    before, gpu.compute_capability = gpu.compute_capability, 75
    yield
    gpu.compute_capability = before


@pytest.mark.parametrize("name", backends.OPS)
def test_every_tile_shape_agrees_with_the_twin(device, name):
    from trajkern.ops import self_check

    assert self_check.failure.__wrapped__(name, device) is None


@pytest.mark.parametrize("kind", ["clustered", "mixed norms"])
def test_awkward_data(device, kind):
    data = DATA[kind](307, 70)
    check_knn(data[7:], data[:7], [3], device)
    check_mahalanobis(*gaussian(data[7:], 19), data[:7], device)


def test_sizes_that_fit_no_tile(device):
    model = predictor(3, 4, 150, 70)
    op = surprise_on(device, model)
    for tile in op._kernel(device).tiles:
        op._kernel(device).tile = tile
        check_surprise(model, draw(23, 4, 150), device, op)


def test_an_infinite_sample_gives_nan(device):
    op = ops.Mahalanobis(draw(3, 1), torch.eye(1), background=(torch.zeros(1), torch.eye(1)))
    distances, classes, background = op.nearest_and_background(torch.tensor([[math.inf], [0]]))
    assert distances.isnan().tolist() == background.isnan().tolist() == [True, False]
    assert classes[0] == 0
