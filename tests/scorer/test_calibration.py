"""Conformal p-values, and the splits that keep them honest."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import betabinom, binom
from tiny_net import TinyNet, batches, images

from trajkern import Activations, Scorer
from trajkern.errors import CalibrationError, SmallDataWarning
from trajkern.io.store import ActivationStore
from trajkern.pipeline.calibration import Calibration, samples_needed
from trajkern.pipeline.split import Splits

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)
rates = st.floats(0.001, 0.999) | st.integers(2, 1000).map(lambda n: 1 / n)


@quick
@given(st.lists(st.integers(-5, 5), min_size=2, max_size=30), rates)
def test_p_values_are_valid_even_with_ties(values, rate):
    """Each of n + 1 exchangeable scores is equally likely to be the new one."""
    p_values = []
    for index, value in enumerate(values):
        others = torch.tensor(values[:index] + values[index + 1 :]).float()
        p_values.append(Calibration(others).p_value(torch.tensor([value]).float()).item())
        assert p_values[-1] == (1 + int((others <= value).sum())) / len(values)
    assert np.mean(np.array(p_values) <= rate) <= rate


@quick
@given(rates)
def test_samples_needed_is_the_fewest_that_can_raise_an_alarm(rate):
    def can_alarm(count):
        return Calibration(torch.zeros(count)).p_value(torch.tensor([-torch.inf])) <= rate

    assert can_alarm(samples_needed(rate))
    assert not can_alarm(samples_needed(rate) - 1)


def test_a_rejected_row_ranks_below_even_an_overflowed_calibration_score():
    assert Calibration(torch.tensor([-torch.inf, -torch.inf, 0])).p_value(torch.tensor([-torch.inf])) == 1 / 4


@quick
@given(st.integers(2, 6), st.integers(60, 200), st.sampled_from([0, 19, 30, 45, 200]), st.booleans(), st.integers(0, 9))
def test_the_splits_are_disjoint_and_cover_the_classes_of_sorted_data(classes, rows, val_rows, standardise, seed):
    def numbered(start, count):
        return Activations(torch.arange(start, start + count)[:, None], labels=torch.arange(count) * classes // count)

    splits = Splits(0.05, standardise, seed)
    if val_rows:
        splits.divide_val(ActivationStore([numbered(rows, val_rows)]))
    parts = [[*splits.add(numbered(0, rows)), *splits.finish()], splits.calibration, *[splits.val] * standardise]
    parts = [Activations.concatenate(part) for part in parts]
    assert sorted(torch.cat([part.features[:, 0] for part in parts]).tolist()) == list(range(rows + val_rows))
    assert all(len(part.labels.unique()) == classes for part in parts)
    assert len(parts[1]) >= 19


@pytest.mark.parametrize(("name", "options"), [("knn", {"k": 1}), ("default", {})])
@pytest.mark.parametrize("with_val", [False, True])
def test_false_alarms_match_the_rate(name, options, with_val):
    """At k = 1, a calibration sample that was also in the bank would make nearly every input an alarm."""
    val = batches(1000, seed=2, size=500) if with_val else None
    scorer = Scorer(TinyNet(), name, 0.1, **options).fit(batches(500 if with_val else 2500, size=500), val)
    assert scorer.calibration_size >= 500
    assert scorer(images(2000, seed=1)[0]).is_ood.float().mean() == pytest.approx(0.1, abs=0.045)  # 3 deviations


class Population:
    """Gaussian classes with the given weights and spreads. A draw is i.i.d., and then sorted by class."""

    def __init__(self, weights, spreads=1):
        self.shares = np.divide(weights, sum(weights))
        self.spreads = np.broadcast_to(spreads, len(weights))
        self.means = 4 * np.random.RandomState(0).randn(len(weights), 4)

    def __call__(self, random, count):
        labels = np.sort(random.choice(len(self.shares), count, p=self.shares))
        points = self.means[labels] + self.spreads[labels, None] * random.randn(count, 4)
        return torch.tensor(points).float()[:, :, None, None], torch.tensor(labels)


BALANCED = Population([1, 1, 1])
IMBALANCED = Population([80, 15, 5], spreads=[1, 1, 3])
LONG_TAIL = Population([100] + 100 * [1], spreads=[3] + 100 * [1])
FLATTEN = torch.nn.Flatten()
RATE, QUERIES, SPLITS = 0.1, 1000, 150


def alarm_counts(draw, name, train_rows, val_rows, model=FLATTEN):
    """How many of QUERIES new ID inputs each of many fits flags, and the number of calibration samples."""
    counts, sizes = [], set()
    for seed in range(SPLITS):
        random = np.random.RandomState(seed)
        scorer = Scorer(model, name, RATE, fit_head=False, seed=seed)
        scorer.fit([draw(random, train_rows)], [draw(random, val_rows)] if val_rows else None)
        counts.append(int(scorer(draw(random, QUERIES)[0]).is_ood.sum()))
        sizes.add(scorer.calibration_size)
    (size,) = sizes
    return np.array(counts), size


def conformal_law(size):
    """Of the count, for exchangeable scores without ties. Its mean is QUERIES·⌊α(n + 1)⌋ / (n + 1)."""
    rank = int(RATE * (size + 1))
    return betabinom(QUERIES, rank, size + 1 - rank)


def deviations(counts, law):
    """How far the mean and the variance of `counts` lie above the law's, each in its standard errors."""
    mean, variance, kurtosis = law.stats("mvk")
    root = len(counts) ** 0.5
    return (
        root * (counts.mean() - mean) / variance**0.5,
        root * (counts.var(ddof=1) / variance - 1) / (kurtosis + 2) ** 0.5,
    )


@pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")
@pytest.mark.parametrize(
    ("draw", "name", "train_rows", "val_rows", "size"),
    [
        pytest.param(BALANCED, "mds", 200, 0, 40, id="train", marks=pytest.mark.slow),
        pytest.param(BALANCED, "mds", 200, 39, 39, id="val, a p-value equal to the rate"),
        pytest.param(BALANCED, "mds+mdspp", 200, 80, 40, id="standardised, val", marks=pytest.mark.slow),
        pytest.param(IMBALANCED, "mds+mdspp", 200, 0, 40, id="imbalanced, standardised, train"),
        pytest.param(LONG_TAIL, "mds+mdspp", 1000, 120, 60, id="classes of one row in val"),
    ],
)
def test_over_many_splits_false_alarms_follow_the_conformal_law(draw, name, train_rows, val_rows, size):
    """A threshold that is one calibration sample off would move the mean by five standard errors or more."""
    counts, calibration_size = alarm_counts(draw, name, train_rows, val_rows)
    mean, variance = deviations(counts, conformal_law(size))
    assert calibration_size == size
    assert abs(mean) < 3
    assert variance < 3
    if draw is BALANCED:  # where classes score differently, stratifying steadies the rate
        assert variance > -3


@pytest.mark.parametrize("val_rows", [0, pytest.param(40, marks=pytest.mark.slow)])
def test_over_many_splits_tied_scores_raise_fewer_alarms_by_the_amount_due(val_rows):
    levels, shares = torch.arange(4.0), np.array([0.06, 0.1, 0.24, 0.6])

    def draw(random, count):
        return levels[random.choice(4, count, p=shares), None, None, None].expand(-1, 2, 1, 1), torch.arange(count) % 2

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2, 2, bias=False))
    torch.nn.init.eye_(model[1].weight)  # so that `mls` scores an input by its level
    counts, size = alarm_counts(draw, "mls", 200, val_rows, model)
    # A level is flagged if fewer than ⌊α(n + 1)⌋ calibration samples are at or below it.
    expected = shares @ binom.cdf(int(RATE * (size + 1)) - 1, size, shares.cumsum())
    measured = counts / QUERIES
    assert 0 < measured.mean() <= RATE
    assert abs(measured.mean() - expected) < 3 * measured.std(ddof=1) / SPLITS**0.5


def test_where_every_score_ties_nothing_is_flagged():
    blank = torch.ones(100, 4, 1, 1)
    out = Scorer(FLATTEN, "knn", 0.5).fit([blank], [blank])(blank)
    assert out.p_value.eq(1).all()
    assert not out.is_ood.any()


@pytest.mark.parametrize(("lone", "with_val", "warned"), [(20, False, True), (20, True, False), (1, False, False)])
def test_many_classes_of_one_row_get_a_warning_unless_val_calibrates(lone, with_val, warned):
    pixels, labels = images(200)
    labels[:lone] = 3 + torch.arange(lone)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SmallDataWarning)
        Scorer(TinyNet(), "knn", fit_head=False).fit([(pixels, labels)], batches(40, seed=2) if with_val else None)
    assert any("10% of train's samples are the only one" in str(each.message) for each in caught) == warned
    assert sum(each.category is SmallDataWarning for each in caught) == warned


def test_too_few_samples_for_the_rate_is_refused_before_the_long_work():
    train = iter(batches(300))
    with pytest.raises(CalibrationError, match="1% needs at least 99 calibration samples, but there are 10"):
        Scorer(TinyNet(), false_alarm_rate=0.01).fit(train, val=batches(10))
    assert len(list(train)) == 5
    with pytest.raises(CalibrationError, match="needs at least 99 calibration samples, but there are 30"):
        Scorer(TinyNet(), false_alarm_rate=0.01).fit(batches(60))


def test_a_new_rate_takes_effect_or_is_refused():
    scorer, pixels = Scorer(TinyNet(), "mds").fit(batches(200)), images(90, seed=1)[0]
    scorer.false_alarm_rate = 0.5
    assert torch.equal(scorer(pixels).is_ood, scorer(pixels).p_value <= 0.5)
    with pytest.raises(CalibrationError, match="999"):
        scorer.false_alarm_rate = 0.001
    assert scorer.false_alarm_rate == 0.5
