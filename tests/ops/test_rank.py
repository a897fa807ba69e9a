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


def test_one_large_variance_does_not_hide_the_others():
    variances, x = torch.ones(2048), torch.ones(1, 2048)
    variances[0], x[0, 0] = 5000**2, 0
    op = Mahalanobis(0 * x, variances.diag())
    assert (op.rank, float(op.nearest(x)[0])) == (2048, 2047)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "decades"), [(torch.float32, 4), (torch.float32, 15), (torch.float64, 100)])
def test_the_units_of_the_columns_change_no_distance(dtype, decades, seed):
    rows = (draw(405, 30, seed=seed) @ (torch.eye(30) + 0.1 * draw(30, 30)) + 2).double()
    scaled = rows * 10 ** (decades * draw(30, seed=seed + 9).double().tanh())
    op = Mahalanobis(scaled[5:6].to(dtype), scaled[5:].T.cov().to(dtype))
    exact = ((rows[:5] - rows[5]) @ rows[5:].T.cov().inverse() * (rows[:5] - rows[5])).sum(1)
    assert op.rank == 30
    assert_relative(op.nearest(scaled[:5])[0], exact, 1e-3)


def test_a_small_column_that_contradicts_the_others_is_noise():
    covariance = torch.tensor([[1, 0, 1e-9], [0, 1, 0], [1e-9, 0, 1e-30]], dtype=torch.float64)
    op = Mahalanobis(torch.zeros(1, 3), covariance)
    assert (op.rank, float(op.nearest(torch.ones(1, 3))[0])) == (2, 2)


@pytest.mark.parametrize("rotated", [False, True])
def test_rtol_ignores_what_is_tiny_beside_the_largest_column(rotated):
    basis = torch.linalg.qr(draw(3, 3).double()).Q if rotated else torch.eye(3, dtype=torch.float64)
    covariance = basis * torch.tensor([1, 0.25, 1e-10]).double() @ basis.T
    mean, x = torch.zeros(3), basis.sum(1)[None]
    op = Mahalanobis(mean[None], covariance, (mean, covariance), rtol=1e-8)
    distance, _, background = op.nearest_and_background(x)
    assert (Mahalanobis(mean[None], covariance).rank, op.rank) == (3, 2)
    assert [float(distance), float(background)] == pytest.approx([5, 5], rel=1e-3)


@pytest.mark.parametrize("rtol", [-1e-9, 1, float("nan")])
def test_a_bad_rtol_is_refused(rtol):
    with pytest.raises(ValueError, match="rtol must be"):
        Mahalanobis(torch.zeros(1, 2), torch.eye(2), rtol=rtol)
