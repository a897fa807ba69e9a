"""The closed-form `default`: its definition in float64, and what it makes of each kind of data."""

import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_paths import assert_close, classified, head, pieces, sample
from torch.nn.functional import normalize, pad

import trajkern
from trajkern import Activations, create_detector
from trajkern.core.activations import FittedHead
from trajkern.core.sampling import ClassIndex
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.detectors.statistics.columns import ColumnMoments
from trajkern.detectors.statistics.linear_transitions import PathMoments
from trajkern.errors import UnsuitableDataWarning
from trajkern.ops.mahalanobis.whitening import inverse_cholesky

WIDE = (12, 30, 40)
quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def class_means(rows, labels):
    return torch.stack([rows[labels == label].mean(0) for label in labels.unique()])


def ridged(covariance, rows, scale=None):
    return covariance + 2 * (covariance if scale is None else scale).trace() / rows * torch.eye(len(covariance))


def form(left, covariance, right):
    return (left @ covariance.inverse() * right).sum(-1)


def definition(train, val, test, width, with_head):
    """The formula of docs/methods/default.md, for wide features with labels and states."""
    acts, labels, count = Activations.concatenate([val, test]), train.labels, len(train)

    def z(values, least=0):
        return (values - values[: len(val)].mean(0)) / values[: len(val)].std(0, correction=0).clamp_min(least)

    rows, x = normalize(train.features.double()), normalize(acts.features.double())
    means, centre = class_means(rows, labels), rows.mean(0)
    plain = (rows - means[labels]).T.cov(correction=0)
    within, overall = ridged(plain, count), ridged(rows.T.cov(correction=0), count, plain)
    distance, nearest = form(x[:, None] - means, within, x[:, None] - means).min(1)
    axis, offset = means[nearest] - centre, x - centre
    length, neighbours = form(axis, within, axis), torch.cdist(x, rows).square().sort().values
    odds = acts.logits.double().softmax(1)
    signals = [
        distance,
        distance - form(offset, overall, offset),
        form(means[nearest] - x, within, axis) / length,
        -form(offset, within, axis) / (length * form(offset, within, offset)).sqrt(),
        (odds / odds.amax(1, keepdim=True)).pow(0.1).sum(1),
    ]
    total = (
        z(torch.stack(signals, 1)).clamp_min(-4)
        @ torch.tensor([1, 1, 1.25, 8 if with_head else 0.75, 6 * with_head]).double()
    )
    if len(val) >= 200:
        radius = neighbours[: len(val), 4].quantile(0.99, interpolation="higher")
        assert (neighbours[:, 4] > radius).any()
        neighbours = neighbours.clamp_max(radius)
    total += 5 * neighbours[:, 0] / neighbours[:, 4]

    def folded(state):
        roots = normalize(state.double().abs().sqrt() * state.sign())
        return roots if roots.shape[1] <= width else sum(pad(p, (0, width - p.shape[1])) for p in roots.split(width, 1))

    routes = [class_means(folded(state), labels) for state in train.states]
    seen = [folded(state) - route[labels] for state, route in zip(train.states, routes, strict=True)]
    new = [folded(state) - route[nearest] for state, route in zip(acts.states, routes, strict=True)]
    terms = []
    for block in range(len(routes) - 1):
        before, after = seen[block : block + 2]
        weight = torch.linalg.solve(ridged(before.T @ before / count, count), before.T @ after / count)
        terms.append(
            ((new[block + 1] - new[block] @ weight).square() / (after - before @ weight).square().mean(0)).sum(1)
        )
    path = z(z(torch.stack(terms, 1).log()).mean(1))

    raw, features = train.features.double(), acts.features.double()
    deviation = ((features - raw.mean(0)) / raw.std(0, correction=0)).square().mean(1).log1p()
    magnitude = z(torch.stack([deviation, features.norm(dim=1).log()], 1), 0.05).abs().amax(1)
    assert (path > 1).any()
    assert (magnitude > 3).any()
    gated = (0.6 if with_head else 0.8) * (path - 1).relu()
    return -(z(total) + gated + (magnitude - 3).relu())[len(val) :]


@pytest.mark.parametrize(("classes", "width", "with_head"), [(4, 256, True), (4, 16, False), (8, 7, True)])
def test_the_definition(classes, width, with_head):
    train, val, *tests = (
        classified(count, seed, widths=WIDE, classes=classes, ood=seed == 3)
        for seed, count in enumerate([2400, 200 if with_head else 120, 30, 30])
    )
    test = Activations.concatenate(tests)
    test.features[0] *= 5
    detector = create_detector("default", width=width).fit(
        pieces(train if with_head else train.replace(logits=None), 500), val
    )
    assert_close(detector.score(test), definition(train, val, test, width, with_head))
    assert_close(torch.cat([detector.score(row) for row in pieces(test[:5], 1)]), detector.score(test)[:5], 1e-5)
    assert detector.score(test[:0]).shape == (0,)


@pytest.fixture(scope="module")
def clipped():
    """A detector that has a radius, and rows on both sides of it."""
    train, val, near, far = (
        classified(n, seed, widths=WIDE, ood=seed == 3) for seed, n in enumerate([600, 200, 20, 20])
    )
    return create_detector("default").fit(train, val), train, val, Activations.concatenate([near, far])


def test_a_file_without_a_radius_keeps_its_scores_and_clipping_only_lowers_them(clipped):
    detector, _, _, rows = clipped
    description, tensors = dump_detector(detector)
    assert torch.equal(restore_detector(description, tensors).score(rows), detector.score(rows))
    del description["parts"][-1]["state"]["radius"]
    exact, scores = restore_detector(description, tensors).score(rows), detector.score(rows)
    distances = detector.bank.op.topk(normalize(rows.features), 5)[0]
    ratios = [(d[:, 0] / d[:, 4]) for d in (distances, distances.clamp_max(detector.radius))]
    assert_close(exact - scores, 5 * (ratios[1] - ratios[0]) / detector.moments["total"][1], 1e-2)
    assert (scores <= exact).all()
    assert torch.equal(scores < exact, distances[:, 4] > detector.radius)


def test_a_detector_that_shares_the_bank_gets_exact_distances(clipped):
    alone, train, val, rows = clipped
    both = [create_detector("default"), create_detector("knn", k=5)]
    trajkern.fit_together(both, train, val)
    together = trajkern.score_together(both, rows)
    assert torch.equal(together[0], alone.score(rows))
    assert_close(together[1], both[1].score(rows), 1e-6)
    assert (-together[1] > alone.radius).any()


def test_a_second_fit_is_not_scored_with_the_first_ones_constants(clipped):
    _, train, val, rows = clipped
    detector, fresh = create_detector("default").fit(train[:300], val), create_detector("default").fit(train[:300], val)
    detector.score(rows)
    assert torch.equal(
        detector.partial_fit(train[300:], val).score(rows), fresh.partial_fit(train[300:], val).score(rows)
    )
    assert torch.equal(detector.fit(train, val).score(rows), clipped[0].score(rows))


def test_the_relative_distance_with_more_classes_than_columns():
    labels = torch.arange(500) % 50
    rows = normalize(randn(500, 32) + 2 * randn(50, 32, seed=1)[labels])
    detector = create_detector("default").fit(Activations(rows, labels=labels), Activations(randn(9, 32, seed=2)))
    x, means = normalize(randn(20, 32, seed=3)), class_means(rows, labels)
    plain = (rows - means[labels]).T.cov(correction=0)
    expected = form(x[:, None] - means, ridged(plain, 500), x[:, None] - means).amin(1)
    expected -= form(x - rows.mean(0), ridged(rows.T.cov(correction=0), 500, plain), x - rows.mean(0))
    assert_close(trajkern.detectors.Batch(Activations(x))[detector.contrasts].relative, expected)


@quick
@given(
    st.sampled_from([1, 2, 3, 10, 40, 200]),
    st.sampled_from([0, 3, 100]),
    st.sampled_from([1e-12, 1, 1e12]),
    st.integers(0, 99),
)
def test_a_far_point_scores_below_all_others_at_any_width_offset_and_scale(width, offset, scale, seed):
    train, test = (scale * (offset + randn(400, width, seed=seed + part)) for part in (0, 1))
    detector = create_detector("default").fit(Activations(train))
    # Along the mean's own direction, along one column, and anywhere.
    steps = torch.stack([torch.ones(width), torch.eye(width)[0], randn(width, seed=seed)])
    far = scale * (offset + 1000 * normalize(torch.cat([steps, -steps])))
    assert detector.score(Activations(far)).max() < detector.score(Activations(test)).min()


@pytest.mark.parametrize("width", [3, 50])
def test_a_column_in_small_units_counts(width):
    units = torch.logspace(4, -4, width)
    train, test = (units * (5 + randn(500, width, seed=seed)) for seed in (0, 1))
    detector, moved = create_detector("default").fit(Activations(train)), test[:20].clone()
    moved[:, -1] += 100 * units[-1]
    assert detector.score(Activations(moved)).max() < detector.score(Activations(test)).quantile(0.01)


def test_the_hole_in_a_ring_and_the_gap_between_two_clusters_are_unusual():
    def ring(seed):
        return normalize(randn(500, 2, seed=seed)) + 0.05 * randn(500, 2, seed=seed + 9)

    def clusters(seed):
        return randn(500, 1, seed=seed) + 20 * (torch.arange(500)[:, None] % 2) - 10

    for draw in (ring, clusters):
        detector = create_detector("default").fit(Activations(draw(0)))
        assert detector.score(Activations(0 * draw(0)[:1])) < detector.score(Activations(draw(1))).min()


def test_unit_vectors_may_be_rounded():
    train, test = (normalize(1 + randn(300, 64, seed=seed)).float() for seed in (0, 1))
    detector = create_detector("default").fit(Activations(train))
    assert_close(detector.score(Activations(test.half())), detector.score(Activations(test)), 1e-2)


def test_a_channel_that_hardly_fires_does_not_swamp_the_score():
    train, test = (randn(400, 64, seed=seed).relu() for seed in (0, 1))
    train[:, 0] = test[:, 0] = 0
    train[:3, 0] = 1e-6
    detector = create_detector("default").fit(Activations(train))
    before = detector.score(Activations(test))
    test[:, 0] = 0.05
    assert detector.score(Activations(test)).median() > before.quantile(0.25)


@pytest.mark.parametrize("widths", [(12, 12, 20), WIDE])
def test_logits_count_only_if_they_are_the_models_own_and_predict_the_labels(widths):
    train, test = classified(400, 0, widths=widths), classified(30, 1, widths=widths)

    def scores(train, test=test, **options):
        return create_detector("default").fit(train, **options).score(test)

    without = scores(train.replace(logits=None))
    assert not torch.allclose(scores(train), without)
    assert torch.equal(scores(train.replace(labels=np.array(list("abcd"))[train.labels])), scores(train))
    assert torch.equal(scores(train.replace(logits=train.logits.roll(1, 1))), without)
    assert torch.equal(scores(train, head=FittedHead(*head(widths[-1]))), without)
    with pytest.warns(UnsuitableDataWarning, match="fitted with 4 logits"):
        assert scores(train, test.replace(logits=None)).isfinite().all()


def test_huge_logits_do_not_hide_huge_features():
    train, test = classified(400, 0, widths=WIDE), classified(100, 1, widths=WIDE)
    detector, huge = create_detector("default").fit(train), test.replace(features=1e3 * test.features)
    assert detector.score(huge.replace(logits=1e3 * test.logits)).max() < detector.score(test).min()
    test.logits[0, 1], test.logits[1, 2], test.logits[2, 3] = torch.inf, torch.nan, -torch.inf
    assert detector.score(test[:3]).isneginf().tolist() == [True, True, False]


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("labels", [None, torch.arange(60), torch.arange(60) % 3])
def test_degenerate_rows_give_finite_scores(width, labels):
    for rows in (torch.zeros(60, width), torch.ones(60, width), randn(60, width)):
        train = Activations(rows, states=[rows, rows], labels=labels)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            detector = create_detector("default").fit(train, train[:20])
        other = 50 + randn(5, width, seed=1)
        scores = detector.score(train), detector.score(Activations(other, states=[other, other]))
        assert torch.cat(scores).isfinite().all()
        assert scores[1].max() < scores[0].min()


def test_an_mlps_setting_selects_the_recipe_that_has_one():
    assert create_detector("default", k=3, gate=2, width=9).name == "default"
    assert create_detector("default", **create_detector("default").settings).name == "default"
    chosen = create_detector("default", gate=2).with_settings(epochs=1)
    assert (chosen.name, chosen.gate, chosen.hidden, chosen.epochs) == ("gated-shortfall", 2, 512, 1)
    assert create_detector("default+knn", hidden=4).name == "gated-shortfall+knn"
    with pytest.raises(ValueError, match="only an MLP"):
        type(create_detector("default"))(epochs=1)


def test_a_single_state_is_not_a_path():
    train, test = sample(200, 0, widths=WIDE), sample(20, 1, widths=WIDE)
    one, none = (create_detector("default").fit(train.replace(states=states)) for states in (train.states[:1], None))
    assert torch.equal(one.score(test), none.score(test.replace(states=None)))


@quick
@given(st.lists(st.integers(0, 40), min_size=2, max_size=4).filter(any), st.integers(0, 99))
def test_path_and_column_moments_merge(sizes, seed):
    rows, labels = 100 + randn(sum(sizes), 9, seed=seed), np.random.default_rng(seed).choice(list("abc"), sum(sizes))

    def statistics(acts):
        index, device = ClassIndex(), rows.device
        path, columns = PathMoments([2, 4, 3], device, index), ColumnMoments(9, device)
        if len(acts):
            path.add(acts.features, torch.from_numpy(index(acts)))
            columns.add(acts.features)
        return path, columns

    acts, ends = Activations(rows, labels=labels), np.cumsum([0, *sizes])
    first, *others = (statistics(acts[start:end]) for start, end in pairwise(ends))
    for kind, whole in enumerate(statistics(acts)):
        for other in others:
            first[kind].merge(other[kind])
        torch.testing.assert_close(first[kind].finish(), whole.finish())


@pytest.mark.parametrize("width", [1, 7, 300])
def test_the_inverse_cholesky_factor(width):
    covariance = ridged(randn(width, 2 * width).cov().view(width, width), 100)
    factor = inverse_cholesky(covariance)
    assert torch.equal(factor, factor.triu())
    torch.testing.assert_close(factor.T @ factor, covariance.inverse().float())
