"""Awkward data, and each op's answer in float64, by its definition."""

from itertools import pairwise

import torch
from torch.nn.functional import gelu

from trajkern import ops


def draw(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def _clustered(count, width):
    spectrum = torch.arange(1, width + 1) ** -0.7
    rows = (draw(12, width, seed=1)[torch.arange(count) % 12] + 0.5 * draw(count, width)) * spectrum
    return torch.nn.functional.normalize(rows.relu() + 1e-3)


DATA = {
    "normal": draw,
    "clustered": _clustered,
    "far from the origin": lambda count, width: 1e4 + draw(count, width),
    "nearly equal": lambda count, width: draw(1, width, seed=1) + 1e-5 * draw(count, width),
    "two tight groups": lambda count, width: 100 * (torch.arange(count)[:, None] % 2) + 1e-3 * draw(count, width),
    "heavy tails": lambda count, width: draw(count, width) / draw(count, width, seed=1).abs().clamp_min(1e-4),
    "mixed norms": lambda count, width: draw(count, width) * 10 ** (2 * draw(count, 1, seed=1)),
    "few values": lambda count, width: draw(count, width).round().clamp(0, 1),
    "tiny": lambda count, width: 1e-17 * draw(count, width),
    "huge": lambda count, width: 1e17 * draw(count, width),
}


def assert_relative(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=0)


def squared_distances(rows, queries):
    return torch.cdist(
        queries.cpu().double(), rows.cpu().double(), compute_mode="donot_use_mm_for_euclid_dist"
    ).square()


def check_knn(rows, queries, ks, device):
    bank = ops.KnnBank(rows.to(device))
    exact = squared_distances(rows, queries)
    ordered = exact.sort().values
    for k in ks:
        distances, indices = bank.topk(queries.to(device), k)
        assert distances.device == indices.device == device
        assert (distances.dtype, indices.dtype) == (torch.float32, torch.int64)
        assert_relative(distances, ordered[:, :k], 2e-5)
        assert_relative(distances, exact.gather(1, indices.cpu()), 2e-5)
        rises, tied_in_order = distances.diff() > 0, (distances.diff() == 0) & (indices.diff() > 0)
        assert (rises | tied_in_order).all()
        assert torch.equal(bank.kth_distance(queries.to(device), k), distances[:, -1])


def gaussian(rows, classes):
    """Class means and the covariance within classes, with the rows dealt to the classes in turn."""
    labels = torch.arange(len(rows)) % classes
    means = torch.stack([rows[labels == c].double().mean(0) for c in range(classes)])
    centred = rows.double() - means[labels]
    return means.to(rows.dtype), centred.T @ centred / len(rows)


def mahalanobis_distances(means, covariance, x):
    values, vectors = torch.linalg.eigh(covariance.double())
    kept = values > len(values) * torch.finfo(covariance.dtype).eps * values[-1]
    whitening = vectors[:, kept] * values[kept].rsqrt()
    return torch.stack([((x.double() - mean.double()) @ whitening).square().sum(1) for mean in means], 1)


def check_mahalanobis(means, covariance, x, device, op=None):
    op = op or ops.Mahalanobis(means.to(device), covariance.to(device))
    distances, classes = op.nearest(x.to(device))
    assert distances.device == classes.device == device
    exact = mahalanobis_distances(means, covariance, x)
    assert_relative(distances, exact.amin(1), 1e-3)
    assert_relative(exact.gather(1, classes.cpu()[:, None])[:, 0], exact.amin(1), 1e-4)


def predictor(classes, layers, width, hidden):
    return {
        "routes": draw(classes, layers, width, seed=1),
        "depth": 0.3 * draw(layers - 1, width, seed=2),
        "w1": draw(hidden, width, seed=3) / width**0.5,
        "b1": 0.3 * draw(hidden, seed=4),
        "w2": draw(width, hidden, seed=5) / hidden**0.5,
        "b2": 0.3 * draw(width, seed=6),
        "variance": draw(layers - 1, width, seed=7).exp(),
    }


def surprise_terms(model, states, classes):
    routes, depth, w1, b1, w2, b2, variance = (tensor.double() for tensor in model.values())
    r = states.double() - routes[classes]
    return ((r[:, 1:] - (gelu((r[:, :-1] + depth) @ w1.T + b1) @ w2.T + b2)).square() / variance).sum(2)


def surprise_on(device, model, **options):
    return ops.Surprise(**{name: tensor.to(device) for name, tensor in model.items()}, **options)


def check_surprise(model, states, device, op=None):
    classes = torch.arange(len(states)) * 7 % len(model["routes"])
    terms = (op or surprise_on(device, model))(states.to(device), classes.to(device))
    assert (terms.device, terms.dtype) == (device, torch.float32)
    assert_relative(terms, surprise_terms(model, states, classes), 1e-4)


def linear_predictor(classes, widths):
    return {
        "routes": draw(classes, sum(widths), seed=1),
        "weights": [draw(b, a, seed=3 + i) / a**0.5 for i, (a, b) in enumerate(pairwise(widths))],
        "variance": draw(sum(widths[1:]), seed=2).exp(),
    }


def linear_errors(model, paths, classes):
    """The terms, and the bound that docs/methods/kernels.md gives on the error of their square roots."""
    r, first, terms, bounds = paths.double() - model["routes"].double()[classes], 0, [], []
    for matrix in model["weights"]:
        (outputs, inputs), start = matrix.shape, first + matrix.shape[1] - model["weights"][0].shape[1]
        before, after = r[:, first : first + inputs + outputs].split([inputs, outputs], 1)
        variance = model["variance"][start : start + outputs].double()
        terms.append(((after - before @ matrix.double().T).square() / variance).sum(1))
        uncancelled = ((after.abs() + before.abs() @ matrix.double().abs().T).square() / variance).sum(1)
        bounds.append((inputs + outputs + 256) * 2**-24 * uncancelled.sqrt())
        first += inputs
    return torch.stack(terms, 1), torch.stack(bounds, 1)


def check_linear_surprise(model, paths, device, op=None):
    classes = torch.arange(len(paths)) * 7 % len(model["routes"])
    terms = (op or ops.LinearSurprise(**model).to(device))(paths.to(device), classes.to(device))
    exact, bound = linear_errors(model, paths, classes)
    assert (terms.device, terms.dtype, terms.shape) == (device, torch.float32, exact.shape)
    error = (terms.cpu().double().sqrt() - exact.sqrt()).abs()
    assert (error <= bound).all(), f"{(error / bound).max():.3g} times the bound"
