"""Which directions of a covariance count, when it comes in less than float64."""

import pytest
import torch
from oracles import assert_relative, draw

from trajkern.ops import Mahalanobis


def test_small_directions_of_a_float32_covariance_count():
    basis, x = torch.linalg.qr(draw(400, 400)).Q, draw(5, 400, seed=1)
    for covariance in (basis * torch.arange(1, 401) ** -2.0 @ basis.T, torch.tensor([1e6] + 399 * [1.0]).diag()):
        covariance = (covariance + covariance.T) / 2
        exact = (x.double() @ torch.linalg.inv(covariance.double()) * x).sum(1)
        assert_relative(Mahalanobis(0 * x[:1], covariance).nearest(x)[0], exact, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rank", "width"), [(30, 64), (63, 64), (1, 300), (100, 300)])
def test_rounding_noise_does_not_count(dtype, rank, width):
    rows = draw(5000, rank) @ torch.linalg.qr(draw(width, rank, seed=1)).Q.T + 3
    assert Mahalanobis(rows[:1], rows.T.cov().to(dtype)).rank == rank


def test_a_constant_column_does_not_count():
    rows = draw(999, 20)
    rows[:, 4] = 7.3
    assert Mahalanobis(rows[:1], rows.T.cov()).rank == 19
