"""Checks each step of the bound on false alarms, and the vectorised code against plain loops."""

import numpy as np
import pytest
from scipy import stats

from trajkern.monitor import bets, reference
from trajkern.monitor.quantiles import Quantiles
from trajkern.monitor.reference import BLOCK, Reference


def p_values(calibration, scores, seed=0, tolerance=0.0):
    ranks, found = Reference(np.sort(calibration), seed), []
    while len(scores):
        batch = scores[: min(100, ranks.room)]
        found.append(ranks.p_values(batch, batch + tolerance))
        ranks.advance(len(found[-1]))
        scores = scores[len(found[-1]) :]
    return np.concatenate(found)


def test_p_values_are_randomised_ranks_among_all_earlier_scores():
    scores = np.round(np.random.default_rng(0).normal(size=700), 1)
    scores[::50] = -np.inf
    found = p_values(scores[:100], scores[100:])
    for index, p_value in enumerate(found, 100):
        lower, at_most = (scores[:index] < scores[index]).sum(), (scores[:index] <= scores[index]).sum()
        assert lower <= p_value * (index + 1) <= at_most + 1
    assert (p_values(scores[:100], scores[100:], tolerance=0.15) >= found).all()


@pytest.mark.parametrize("decimals", [0, 8])
def test_p_values_stay_independent_and_uniform_through_thinnings(decimals, monkeypatch):
    monkeypatch.setattr(reference, "CAPACITY", 20)
    scores = np.round(np.random.default_rng(1).normal(size=10 + 400 * BLOCK), decimals)
    found = p_values(scores[:10], scores[10:])
    assert stats.kstest(found, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 0.01
    # A reference that stood still would give its p-values one error, and their means far more variance.
    means = found.reshape(-1, BLOCK).mean(1)
    assert means.var() * 12 * BLOCK == pytest.approx(1, abs=0.2)
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.15


def test_every_bet_is_fair_and_falls_as_scores_rise():
    bounds = Quantiles(np.arange(100.0)).upper_bounds(1e-6)
    for table, edges in (bets._conformal_bets(), bets._EDGES), (bets._fixed_bets(bounds), bounds):
        np.testing.assert_allclose(np.diff(np.r_[0, edges, 1]) @ table, 1, rtol=1e-12)
        assert (np.diff(table, axis=0) <= 1e-12).all()
        assert table.min() > 0.1
    assert bets._CONFORMAL_SHARE + bets._FIXED_SHARE + bets._RISK_SHARE <= 1
    assert bets.CODES <= 256


def test_the_quantiles_bounds_fail_no_more_often_than_their_risk():
    samples = np.random.default_rng(0).random((2000, 100))
    bounds = Quantiles(samples[0]).upper_bounds(0.1)
    failures = [(Quantiles(sample)._cuts > bounds).any() for sample in samples]
    assert 0.05 < np.mean(failures) <= 0.1


def test_the_statistic_is_the_shiryaev_roberts_recursion():
    tests, plain = bets.ShiryaevRoberts(Quantiles(np.arange(100.0)), 1e30), np.zeros(bets.BETS)
    highest = np.full(BLOCK, bets.CODES - 1)  # which comes nearest to underflow
    for codes in [*np.random.default_rng(0).integers(60, bets.CODES, (2, BLOCK)), highest, np.zeros(3, int)]:
        assert tests.advance(codes) == len(codes)
        tests.end_block()
        for code in codes:
            plain = tests._table[code] * (plain + 1)
        np.testing.assert_allclose(tests.sums, plain, rtol=1e-10)
    conformal, fixed = np.split(plain, [len(bets._CHANGES)])
    assert tests.evidence * 1e30 == pytest.approx(max(0.9 * conformal.mean(), 0.05 * fixed.mean()))
