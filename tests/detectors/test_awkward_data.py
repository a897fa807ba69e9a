"""Data and settings on which other libraries gave wrong answers or unclear errors."""

import os

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close, create, mapped, sample

import trajkern
from trajkern import Activations
from trajkern.errors import MissingInputError, SmallDataWarning


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_far_from_the_origin_no_distance_is_negative():
    acts = Activations(1e4 + randn(64, 8), labels=torch.arange(64) % 2)
    assert (create("knn", k=1).fit(acts).score(acts) == 0).all()
    centred = Activations(acts.features - 1e4, labels=acts.labels)
    assert_close(create("mds").fit(acts).score(acts), create("mds").fit(centred).score(centred), 1e-3)


@pytest.mark.skipif(os.environ.get("TRAJKERN_BACKEND") == "reference", reason="only the kernels promise this")
@pytest.mark.parametrize("name", ["mds", "rmds", "mdspp", "rmdspp", "knn"])
def test_a_query_scores_the_same_alone_and_in_a_batch_on_any_threads(name):
    train, test = (sample(1024, seed, widths=(12, 150)) for seed in (0, 1))
    train.features += randn(1024, 150)
    detector, threads = create(name).fit(train), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = detector.score(test)[::100]
        torch.set_num_threads(1)
        assert torch.equal(torch.cat([detector.score(test[row]) for row in range(0, 1024, 100)]), together)
    finally:
        torch.set_num_threads(threads)


def test_a_given_k_must_fit_the_bank_but_the_default_shrinks():
    acts = Activations(randn(3, 8))
    with pytest.raises(ValueError, match=r"k = 6 .* 3 rows"):
        create("knn", k=6).fit(acts)
    with pytest.warns(SmallDataWarning, match="from 50 to 3"):
        shrunk = create("knn").fit(acts)
    assert torch.equal(shrunk.score(acts), create("knn", k=3).fit(acts).score(acts))


def test_a_row_repeated_more_than_k_times_is_at_distance_zero():
    rows = randn(5000, 8)
    rows[:4097] = rows[0].clone()
    assert create("knn", k=4096).fit(Activations(rows)).score(Activations(rows[:1])) == 0


def test_knn_ignores_length_however_extreme():
    detector, queries = create("knn").fit(Activations(randn(99, 8))), randn(5, 8, seed=1)
    for length in (1e-30, 1e30):
        assert_close(detector.score(Activations(queries * length)), detector.score(Activations(queries)))


@pytest.mark.parametrize("name", ["mds", "rmds", "mdspp", "rmdspp", "xmds"])
def test_a_short_rank_warns_that_directions_are_ignored(name):
    with pytest.warns(SmallDataWarning, match="10 rows has rank 6 in 64 dimensions.*ignored.*more varied rows"):
        create(name).fit(sample(10, 0, widths=(64, 64)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["default", "gated-shortfall", "gated-surprise", "trajectory"])
def test_a_short_rank_is_no_warning_where_a_ridge_keeps_every_direction(name):
    detector = create(name).fit(sample(40, 0, widths=(64, 64)))
    gaussians = detector.distances if name == "default" else detector.transitions.gaussians
    assert gaussians.op.rank == 64


def test_a_constant_column_is_ignored():
    train, test = sample(200, 0), sample(20, 1)
    without = create("mds").fit(Activations(train.features[:, 1:], labels=train.labels))
    train.features[:, 0] = 0.1
    with pytest.warns(SmallDataWarning, match="rank 19 in 20"):
        detector = create("mds").fit(train)
    assert_close(detector.score(test), without.score(Activations(test.features[:, 1:])))


def test_a_class_of_one_sample_is_its_own_mean_and_adds_nothing_to_the_covariance():
    train, test = sample(200, 0), sample(20, 1)
    lone = Activations(50 + randn(1, 20), labels=[9])
    detector = create("mds").fit(Activations.concatenate([Activations(train.features, labels=train.labels), lone]))
    assert detector.score(lone) == 0
    assert_close(detector.score(test), create("mds").fit(train).score(test) * 201 / 200)  # one more row divides it


def test_an_all_zero_feature_vector_stays_at_the_origin():
    rows, zero = randn(9, 8), torch.zeros(1, 8)
    assert_close(create("knn", k=1).fit(Activations(rows)).score(Activations(zero)), [-1])
    assert create("knn", k=1).fit(Activations(torch.cat([rows, zero]))).score(Activations(zero)) == 0


@pytest.mark.filterwarnings("error")
def test_default_still_works_with_fewer_rows_than_dimensions():
    widths = (16, 16, 200)
    detector = create("default").fit(sample(100, 0, widths=widths))
    scores = (detector.score(sample(100, 1, widths=widths, ood=ood)) for ood in (False, True))
    assert trajkern.metrics.evaluate(*scores).auroc > 0.95


def test_default_without_labels_is_default_with_one_class():
    train, test = sample(200, 0), sample(50, 1)
    first, second = (create("default").fit(train.replace(labels=y), test) for y in (None, 0 * train.labels))
    assert torch.equal(first.score(test), second.score(test))


def test_default_with_one_row_to_a_class():
    train = sample(60, 0).replace(labels=torch.arange(60))
    detector = create("default").fit(train, sample(40, 1))
    assert trajkern.metrics.evaluate(*(detector.score(sample(99, 2, ood=ood)) for ood in (False, True))).auroc > 0.9


def test_a_class_at_the_centre_of_the_others_is_not_flagged():
    def rows(seed):
        acts = sample(600, seed).replace(labels=torch.arange(600) % 3)
        noise = torch.randn(600, 10, generator=torch.Generator().manual_seed(seed))
        return acts.replace(features=100 + noise + 4 * acts.labels[:, None] * torch.tensor([1, -1] * 5))

    test = rows(1)
    scores = create("default").fit(rows(0)).score(test)
    assert trajkern.metrics.evaluate(scores[test.labels != 1], scores[test.labels == 1]).auroc < 0.9


@pytest.mark.parametrize("name", ["trajectory", "default"])
@pytest.mark.parametrize("widths", [(32, 32, 32), (32, 32, 48)])
def test_a_silent_channel_that_fires_once_does_not_swamp_the_score(name, widths):
    train, test = sample(400, 0, widths=widths), sample(200, 1, widths=widths)
    typical = test.states[1][:, 7].std()
    train.states[1][:, 7] = test.states[1][:, 7] = 0
    detector = create(name).fit(train)
    before = detector.score(test)
    test.states[1][:, 7] = typical / 2
    assert detector.score(test).median() > before.quantile(0.05)


def test_one_class_is_refused_only_where_it_means_nothing():
    train = sample(200, 0)
    unlabelled = Activations(train.features, states=train.states)
    detector = create("default").fit(unlabelled)
    assert trajkern.metrics.evaluate(*(detector.score(sample(99, 1, ood=ood)) for ood in (False, True))).auroc > 0.95
    with pytest.raises(ValueError, match="two classes"):
        create("rmds").fit(train[::4])


@pytest.mark.parametrize(
    ("name", "settings", "error", "message"),
    [
        ("mahalanobis", {}, ValueError, "no detector 'mahalanobis'.*mdspp"),
        ("knn+", {}, ValueError, "no detector ''"),
        (None, {}, TypeError, "must be a string"),
        ("mds", {"k": 3}, TypeError, "no setting 'k'"),
        ("knn+trajectory", {"kk": 3}, TypeError, "no setting 'kk'.*epochs"),
        ("knn", {"k": 0}, ValueError, "k must be a positive integer"),
        ("knn+trajectory", {"k": 2.5}, ValueError, "k must be a positive integer"),
        ("trajectory", {"epochs": -1}, ValueError, "epochs must be"),
        ("default", {"gate": float("nan")}, ValueError, "gate must be"),
    ],
)
def test_bad_names_and_settings(name, settings, error, message):
    with pytest.raises(error, match=message):
        trajkern.create_detector(name, **settings)


def test_bad_fit_arguments():
    train, detector = sample(80, 0), create("mdspp+trajectory")
    with pytest.raises(TypeError, match="Activations"):
        detector.fit(train.features)
    with pytest.raises(TypeError, match="Activations"):
        detector.score(train.features)
    with pytest.raises(TypeError, match="create_detector"):
        trajkern.fit_together(["knn"], train)
    with pytest.raises(ValueError, match="widths"):
        detector.fit([train, mapped(train, lambda tensor: tensor[:, 1:])])
    with pytest.raises(ValueError, match="widths"):
        detector.fit(train, mapped(train, lambda tensor: tensor[:, 1:]))
    with pytest.raises(ValueError, match="2 held-out ID rows, but there are 1"):
        detector.fit(train, train[:1])
    with pytest.raises(ValueError, match="only some batches of train have labels"):
        create("knn").fit([train, Activations(train.features)])
    with pytest.raises(ValueError, match="label is NaN"):
        create("mds").fit(Activations(train.features, labels=np.r_[np.nan, np.ones(79)]))
    with pytest.raises(ValueError, match=r"head must be W \(C, D\)"):
        detector.fit(train, head=(torch.ones(4, 20), torch.ones(5)))
    with pytest.raises(ValueError, match=r"head must be W \(C, D\)"):
        detector.fit(train, head=torch.nn.Linear(20, 4))
    with pytest.raises(ValueError, match="seed"):
        detector.fit(train, seed=-1)
    with pytest.raises(MissingInputError, match="two blocks"):
        detector.fit(Activations(train.features, states=train.states[:1], labels=train.labels))
    assert not detector.fitted
