"""Each detector against its definition in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_paths import assert_close, create, sample
from torch.nn.functional import gelu, layer_norm, normalize

import trajkern
from trajkern import Activations

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def distances(rows, labels, queries, ridge=0):
    """(Q, C) squared Mahalanobis distances."""
    classes, place = labels.unique(return_inverse=True)
    means = torch.stack([rows[labels == label].mean(0) for label in classes])
    centred = rows - means[place]
    offsets = queries[:, None] - means
    covariance = centred.T @ centred / len(rows) + ridge * torch.eye(rows.shape[1], dtype=rows.dtype)
    return (offsets @ torch.linalg.pinv(covariance, hermitian=True) * offsets).sum(2)


def mds(rows, labels, queries):
    return -distances(rows, labels, queries).amin(1)


def rmds(rows, labels, queries):
    return mds(rows, labels, queries) - mds(rows, 0 * labels, queries)


def knn(rows, queries, k):
    return -(normalize(queries)[:, None] - normalize(rows)).square().sum(2).kthvalue(k).values


def z(values, val_values):
    return (values - val_values.mean(0)) / val_values.std(0, correction=0)


def surprise_terms(transitions, train, acts, ridge=0):
    """Eq. 2, 3 and 6 of the paper. Only the projections and the trained MLP come from the detector."""

    def path(acts):
        states = [normalize(state.double()) if transitions.unit_states else state.double() for state in acts.states]
        matrices = {len(matrix): matrix.double() for matrix in transitions.projections}
        return torch.stack([state @ matrices[state.shape[1]] if matrices else state for state in states], 1)

    routes = torch.stack([path(train)[train.labels == label].mean(0) for label in train.labels.unique()])
    fit_residuals = path(train) - routes[train.labels]
    scale = fit_residuals.square().mean((0, 2), keepdim=True).rsqrt()
    mlp = {key: value.double() for key, value in transitions.op.state_dict().items()}

    def errors(r):
        return r[:, 1:] - (gelu((r[:, :-1] + mlp["depth"]) @ mlp["w1"].T + mlp["b1"]) @ mlp["w2"].T + mlp["b2"])

    rows, queries = (normalize(each.features.double()) for each in (train, acts))
    nearest = distances(rows, train.labels, queries, ridge).argmin(1)
    variance = errors(fit_residuals * scale).square().mean(0)
    return (errors((path(acts) - routes[nearest]) * scale).square() / variance).sum(2)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(8, 90), st.integers(3, 40), st.integers(2, 5), st.sampled_from([0, 5]), st.integers(0, 999))
def test_feature_detectors_at_any_size_and_rank(count, width, classes, offset, seed):
    random = torch.Generator().manual_seed(seed)
    rows, queries = (offset + torch.randn(n, width, generator=random, dtype=torch.float64) for n in (count, 9))
    labels, k = torch.arange(count) % classes, 1 + seed % count
    expected = {
        "mds": mds(rows, labels, queries),
        "rmds": rmds(rows, labels, queries),
        "mdspp": mds(normalize(rows), labels, normalize(queries)),
        "rmdspp": rmds(normalize(rows), labels, normalize(queries)),
        "knn": knn(rows, queries, k),
    }
    for name, scores in expected.items():
        detector = create(name, **{"k": k} if name == "knn" else {}).fit(Activations(rows, labels=labels))
        assert_close(detector.score(Activations(queries)), scores, 1e-3)


def test_msp_keeps_confident_samples_apart():
    logits = Activations(logits=torch.tensor([[1000.0, 0, 0], [25, 0, 0], [20, 0, 0], [0, 0, 0]]))
    scores = create("msp").fit(logits).score(logits)
    assert scores.tolist() == pytest.approx([1, 1, 1, 1 / 3])
    assert (scores.diff() < 0).all()


@pytest.mark.parametrize("with_norm", [False, True])
def test_xmds(with_norm):
    train, test = sample(300, 0, widths=(10, 10, 10)), sample(50, 1, widths=(10, 10, 10))
    norm = torch.nn.LayerNorm(10).requires_grad_(False)
    norm.weight.copy_(torch.linspace(0.5, 2, 10))
    norm.bias.copy_(torch.linspace(-1, 2, 10))

    def path(acts):
        states = torch.stack(acts.states, 1).double()
        normed = layer_norm(states, (10,), norm.weight.double(), norm.bias.double()) if with_norm else states
        return normalize(normed, dim=2)

    variances = path(train).var(0, correction=0).sum(1, keepdim=True)
    rows, queries = ((path(acts) * variances / variances.sum()).sum(1) for acts in (train, test))
    detector = create("xmds").fit(train, final_norm=norm if with_norm else None)
    assert_close(detector.score(test), mds(rows, train.labels, queries), 1e-3)


@pytest.mark.parametrize("widths", [(16, 16, 16), (24, 24, 40)])
def test_trajectory(widths):
    train, test = sample(400, 0, widths=widths), sample(60, 1, widths=widths, ood=True)
    detector = create("trajectory", width=8).fit(train)
    assert_close(detector.score(test), -surprise_terms(detector.transitions, train, test).sum(1))


def test_the_predictor_learns_that_a_path_belongs_together():
    """Shuffling one block's states within each class leaves every marginal as it was."""
    detector = create("trajectory", hidden=128, epochs=12).fit(sample(600, 0, widths=(12, 12, 12)))
    test = sample(200, 1, widths=(12, 12, 12))
    shuffled = Activations(test.features, states=[test.states[0], test.states[1].roll(4, 0), test.states[2]])
    assert trajkern.metrics.evaluate(detector.score(test), detector.score(shuffled)).auroc > 0.95


@pytest.mark.parametrize("weight", [None, 1.5])
def test_fusion(weight):
    train, val, test = sample(300, 0), sample(80, 1), sample(50, 2, ood=True)
    parts = create("mdspp").fit(train), create("trajectory").fit(train)
    (base, path), (val_base, val_path) = ([part.score(acts).double() for part in parts] for acts in (test, val))
    slope = np.polyfit(z(val_base, val_base), z(val_path, val_path), 1)[0]
    expected = z(base, val_base) + (weight or 0.3) * (z(path, val_path) - slope * z(base, val_base))
    fused = create("mdspp+trajectory", **{"weight": weight} if weight else {}).fit(train, val)
    assert_close(fused.score(test), expected)


def test_gated_surprise():
    train, val = sample(400, 0), sample(80, 1)
    test = Activations.concatenate([sample(40, 2), sample(40, 3, ood=True)])
    detector = create("gated-surprise", width=8).fit(train, val)
    rows = normalize(train.features.double())

    def signals(acts):
        queries = normalize(acts.features.double())
        terms = surprise_terms(detector.transitions, train, acts)
        return torch.column_stack([-rmds(rows, train.labels, queries), -knn(rows, queries, 10), terms.log()])

    def summaries(acts):
        standard = z(signals(acts), signals(val))
        return torch.column_stack([standard[:, :2].sum(1), standard[:, 2:].mean(1)])

    final, path = z(summaries(test), summaries(val)).T
    assert (path < 1).any()
    assert (path > 1).any()
    assert_close(detector.score(test), -(final + (path - 1).clamp_min(0)))


def test_gated_shortfall():
    train, val = sample(400, 0), sample(80, 1)
    test = Activations.concatenate([sample(40, 2), sample(40, 3, ood=True)])
    detector = create("gated-shortfall", width=8).fit(train, val)
    rows, (classes, place) = normalize(train.features.double()), train.labels.unique(return_inverse=True)
    means = torch.stack([rows[train.labels == label].mean(0) for label in classes])
    ridge = 2 * (rows - means[place]).square().sum() / len(rows) ** 2
    to_centre = distances(rows, train.labels, means.mean(0)[None], ridge)[0]

    def signals(acts):
        queries = normalize(acts.features.double())
        distance, nearest = distances(rows, train.labels, queries, ridge).min(1)
        relative = distance - distances(rows, 0 * train.labels, queries, ridge)[:, 0]
        # By the law of cosines, in the triangle of the query, its class's mean and the centre.
        from_centre = distances(rows, train.labels, queries + means[nearest] - means.mean(0), ridge)
        shortfall = (distance + to_centre[nearest] - from_centre.gather(1, nearest[:, None])[:, 0]) / 2
        rooted = (each.replace(states=[s.double() / s.abs().sqrt() for s in each.states]) for each in (train, acts))
        terms = surprise_terms(detector.transitions, *rooted, ridge).log()
        return torch.column_stack([-knn(rows, queries, 2), distance, relative, shortfall / to_centre[nearest], terms])

    def summaries(acts):
        standard = z(signals(acts), signals(val))
        return torch.column_stack([standard[:, 0] / 2 + standard[:, 1:4].sum(1), standard[:, 4:].mean(1)])

    final, path = z(summaries(test), summaries(val)).T
    assert_close(detector.score(test), -(final + (path - 1).clamp_min(0)))
