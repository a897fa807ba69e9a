"""Conformal p-values, and the splits that keep them honest."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_net import TinyNet, batches, images

from trajkern import Activations, Scorer
from trajkern.errors import CalibrationError
from trajkern.scorer.calibration import Calibration, samples_needed
from trajkern.scorer.splits import Splits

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
        splits.divide_val([numbered(rows, val_rows)])
    parts = [list(splits.fit_rows([numbered(0, rows)])), splits.calibration, *[splits.val_rows()] * standardise]
    parts = [Activations.concatenate(part) for part in parts]
    assert sorted(torch.cat([part.features[:, 0] for part in parts]).tolist()) == list(range(rows + val_rows))
    assert all(len(part.labels.unique()) == classes for part in parts)
    assert len(parts[1]) >= 19


@pytest.mark.parametrize(("name", "options"), [("knn", {"k": 1}), ("default", {"k": 1, "hidden": 16, "epochs": 2})])
@pytest.mark.parametrize("with_val", [False, True])
def test_false_alarms_match_the_rate(name, options, with_val):
    """At k = 1, a calibration sample that was also in the bank would make nearly every input an alarm."""
    val = batches(1000, seed=2, size=500) if with_val else None
    scorer = Scorer(TinyNet(), name, 0.1, **options).fit(batches(500 if with_val else 2500, size=500), val)
    assert scorer.calibration_size >= 500
    assert scorer(images(2000, seed=1)[0]).is_ood.float().mean() == pytest.approx(0.1, abs=0.045)  # 3 deviations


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
