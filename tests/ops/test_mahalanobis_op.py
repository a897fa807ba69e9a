import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import DATA, assert_relative, check_mahalanobis, draw, gaussian, mahalanobis_distances

from trajkern.ops import Mahalanobis


@pytest.mark.parametrize("kind", DATA)
def test_awkward_data(device, kind):
    data = DATA[kind](619, 45)
    check_mahalanobis(*gaussian(data[19:], 37), data[:19], device)


@given(classes=st.integers(1, 80), width=st.integers(1, 100), batch=st.integers(1, 40))
def test_any_size(device, classes, width, batch):
    check_mahalanobis(*gaussian(draw(400, width), classes), draw(batch, width, seed=1), device)


@pytest.mark.large
@pytest.mark.parametrize("batch", [1, 30, 1100])
def test_many_classes_and_dimensions(device, batch):
    data = DATA["clustered"](3000 + batch, 530)
    check_mahalanobis(*gaussian(data[batch:], 101), data[:batch], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_covariance_uses_the_pseudo_inverse(device, dtype):
    rows = draw(10, 64)
    rows[:, 5], rows[:, 6] = 3, 0
    means, covariance = gaussian(rows, 2)
    op = Mahalanobis(means.to(device), covariance.to(device, dtype))
    assert op.rank == 8
    check_mahalanobis(means, covariance.to(dtype), draw(5, 64, seed=1), device, op)


def test_a_zero_covariance_gives_zero(device):
    op = Mahalanobis(draw(3, 4).to(device), torch.zeros(4, 4, device=device))
    assert op.rank == 0
    assert op.nearest(draw(2, 4).to(device))[0].tolist() == [0, 0]


@pytest.mark.parametrize("decades", [2, 3.4, 6])
def test_an_ill_conditioned_covariance(device, decades):
    rotation = torch.linalg.qr(draw(40, 40, dtype=torch.float64)).Q
    data = (draw(510, 40, dtype=torch.float64) * torch.logspace(0, -decades, 40)) @ rotation
    check_mahalanobis(*gaussian(data[10:], 5), data[:10], device)


def test_classes_too_close_for_float32_scores(device):
    means = torch.cat([1e3 + 1e-2 * draw(40, 24), -1e3 + 1e-2 * draw(40, 24, seed=1)])
    x = means[::9] + 1e-3 * draw(9, 24, seed=2)
    op = Mahalanobis(means.to(device), torch.eye(24, device=device))
    assert op.nearest(x.to(device))[1].tolist() == list(range(0, 80, 9))
    check_mahalanobis(means, torch.eye(24), x, device, op)


def test_a_mean_is_exactly_zero_from_itself_and_ties_go_to_the_lower_class(device):
    means = (1e4 + draw(6, 20)).repeat(2, 1).to(device)
    distances, classes = Mahalanobis(means, torch.eye(20, device=device)).nearest(means)
    assert distances.eq(0).all()
    assert classes.tolist() == 2 * list(range(6))


def test_the_background_shares_the_pass(device):
    data = 50 + DATA["clustered"](420, 50)
    x, (means, covariance), (centre, spread) = data[:20], gaussian(data[20:], 12), gaussian(data[20:60], 1)
    op = Mahalanobis(means, covariance, background=(centre[0], spread)).to(device)
    distances, classes, background = op.nearest_and_background(x.to(device))
    assert all(map(torch.equal, (distances, classes), op.nearest(x.to(device))))
    check_mahalanobis(means, covariance, x, device, op)
    assert_relative(background, mahalanobis_distances(centre, spread, x)[:, 0], 1e-3)


def test_a_query_that_is_not_finite_affects_no_other(device):
    means, covariance = gaussian(draw(200, 20), 5)
    op = Mahalanobis(means, covariance, background=(means[0], covariance)).to(device)
    x = draw(5, 20, seed=1).to(device)
    clean = op.nearest_and_background(x)
    x[0, 19], x[2, 0] = math.nan, math.inf
    distances, classes, background = results = op.nearest_and_background(x)
    assert distances[[0, 2]].isnan().all()
    assert background[[0, 2]].isnan().all()
    assert classes[[0, 2]].tolist() == [0, 0]
    assert all(torch.equal(after[[1, 3, 4]], before[[1, 3, 4]]) for after, before in zip(results, clean, strict=True))


def test_float64_keeps_differences_that_float32_would_lose(device):
    data = 1e9 + draw(205, 10, dtype=torch.float64)
    check_mahalanobis(*gaussian(data[5:], 7), data[:5], device)


@pytest.mark.large
def test_a_batch_of_50_000(device):
    check_mahalanobis(*gaussian(draw(200, 16), 20), draw(50_000, 16, seed=1), device)


@pytest.mark.parametrize("batch", [6, 36])  # a GPU has a kernel for each
@pytest.mark.parametrize(("rank", "width"), [(2, 3), (25, 40)])
def test_a_sample_far_along_an_ignored_direction(device, rank, width, batch):
    basis = torch.linalg.qr(draw(width, width, dtype=torch.float64)).Q
    kept, means, inside = basis[:rank], 3 * draw(5, rank, seed=1).double(), draw(batch, rank, seed=2).double()
    x = inside @ kept + 10 ** (3 + torch.arange(batch)[:, None] % 6) * basis[-1]
    op = Mahalanobis(means @ kept, kept.T @ kept, background=(means[0] @ kept, 4 * kept.T @ kept))
    op = Mahalanobis.from_state_dict(op.state_dict()).to(device)
    distances, classes, background = op.nearest_and_background(x.to(device))
    exact = torch.cdist(inside, means).square()
    assert_relative(distances, exact.amin(1), 1e-3)
    assert_relative(background, exact[:, 0] / 4, 1e-3)
    assert classes.tolist() == exact.argmin(1).tolist()


@pytest.mark.only("cpu")
@pytest.mark.parametrize(("apart", "spread"), [(1, 0), (1, 1e-4), (1, 0.03), (100, 1e-3), (100, 0.3), (1e4, 0.3)])
def test_clustered_means(device, apart, spread):
    means = apart * draw(3, 300).repeat(50, 1) + spread * draw(150, 300, seed=1)
    x = means[:21] + draw(21, 300, seed=2) * torch.tensor([1, 1e-2, 0]).repeat_interleave(7)[:, None]
    op = Mahalanobis(means, torch.eye(300))
    check_mahalanobis(means, torch.eye(300), x, device, op)
    distances, classes = op.nearest(torch.cat([x, math.nan * x[:1]]))
    assert classes[14:].tolist() == [c if spread else c % 3 for c in range(14, 21)] + [0]
    assert distances[-1].isnan()
    assert torch.equal(torch.cat([op.nearest(row)[0] for row in x.split(1)]), distances[:-1])


@pytest.mark.parametrize("repeat", [False, True])
def test_columns_in_very_different_units(device, repeat):
    rows, units = draw(210, 12, dtype=torch.float64) @ draw(12, 12, seed=1).double(), torch.logspace(-8, 8, 12)
    exact = mahalanobis_distances(*gaussian(rows[10:], 5), rows[:10])
    rows = rows * units
    rows = torch.cat([rows, rows[:, 5:6]], 1) if repeat else rows
    op = Mahalanobis(*gaussian(rows[10:], 5)).to(device)
    assert op.rank == 12
    assert_relative(op.nearest(rows[:10].to(device))[0], exact.amin(1), 1e-3)


@pytest.mark.parametrize("far_classes", [2, 38])
def test_classes_too_close_for_float64_scores(device, backend, far_classes):
    means = draw(40, 24, dtype=torch.float64)
    means[:far_classes] += 1e10 * (-1) ** torch.arange(far_classes)[:, None]
    x = means.repeat(3, 1) + draw(120, 24, seed=1) * torch.tensor([1, 1e-5, 0]).repeat_interleave(40)[:, None]
    op = Mahalanobis(means, torch.eye(24)).to(device)
    for batch in (x, x[::17]):
        check_mahalanobis(means, torch.eye(24), batch, device, op)
    if backend not in ("reference", "fallback", "cuda", "emulated"):
        assert torch.equal(torch.cat([op.nearest(row)[0] for row in x.split(1)]), op.nearest(x)[0])
