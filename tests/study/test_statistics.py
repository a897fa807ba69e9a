"""Each statistic against a value from another route."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.formula.api import ols
from tables_of_results import results

from trajkern import metrics
from trajkern.study import statistics
from trajkern.study.running.summaries import feature_statistics


def least_squares_anova(table):
    fitted = sm.stats.anova_lm(
        ols("auroc ~ model * method * category", table.rename(columns={"detector": "method"})).fit()
    )
    return fitted.rename(index=lambda name: name.replace(":", " × ").lower())


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(2, 4), st.integers(2, 4), st.integers(3, 8), st.integers(0, 99))
def test_the_anova_is_statsmodels(models, detectors, datasets, seed):
    table = results(models, detectors, datasets, seed).sample(frac=1, random_state=seed)
    ours = statistics.anova(table)
    peer = least_squares_anova(table).loc[ours.index]
    np.testing.assert_allclose(ours[["df", "sum_sq", "F", "p"]], peer[["df", "sum_sq", "F", "PR(>F)"]], rtol=1e-6)
    assert ours["sum_sq"].sum() == pytest.approx(table["auroc"].var(ddof=0) * len(table))


def test_the_anova_at_the_papers_size():
    table = results(56, 21)
    assert statistics.anova(table)["df"].tolist() == [55, 20, 3, 1100, 165, 60, 3300, 4704]
    left_out = statistics.anova_leaving_out(table)
    assert {name: each["df"]["residual"] / (56 * 21) for name, each in left_out.items()} == {
        "near": 3,
        "far": 2,
        "extreme": 3,
        "synthetic": 4,
    }


def test_one_model_and_no_replicates():
    table = results(1).drop_duplicates(["detector", "category"])
    anova = statistics.anova(table)
    assert list(anova.index) == ["method", "category", "method × category", "residual"]
    assert anova["p"].isna().all()
    assert anova["share"].sum() == pytest.approx(100)
    assert np.isnan([*statistics.friedman(table), *statistics.mean_ranks(table)["low"]]).all()


def test_missing_cells_drop_the_emptiest_level_first():
    table = results(6, 6)
    holes = table.query("not (model == 'm1' and detector != 'd0') and not (detector == 'd3' and model < 'm4')")
    assert statistics.complete(holes).dropped == [("model", "m1"), ("detector", "d3")]
    assert statistics.anova(holes).equals(statistics.anova(table.query("model != 'm1' and detector != 'd3'")))


def test_ranks_and_friedman_from_their_definitions():
    table = results(7, 4)
    ranks = (-table["auroc"].to_numpy().reshape(7, 4, 8).mean(2)).argsort().argsort() + 1
    ours = statistics.mean_ranks(table)
    assert ours["rank"].is_monotonic_increasing
    for number, column in enumerate(ranks.T):
        interval = np.clip(sm.stats.DescrStatsW(column).tconfint_mean(), 1, 4)
        assert ours.loc[f"d{number}", ["rank", "low", "high"]].tolist() == pytest.approx([column.mean(), *interval])
    chi2 = 12 * 7 / (4 * 5) * ((ranks.mean(0) - 2.5) ** 2).sum()
    assert statistics.friedman(table) == pytest.approx((chi2, stats.chi2.sf(chi2, 3)))


def test_the_interval_of_a_rank_holds_only_possible_ranks():
    ranks = statistics.mean_ranks(results(2, 9))
    assert (ranks["low"].min(), ranks["high"].max()) == (1, 9)


def test_the_critical_difference_is_demsars():
    # His example has 4 classifiers on 14 data sets.
    assert statistics.critical_difference(results(14, 4)) == pytest.approx(1.25, abs=0.005)


def test_seeds_are_no_replicates():
    table = results(5)
    seeds = pd.concat([table.assign(seed=n, auroc=table["auroc"] + n - 1) for n in range(3)])
    for statistic in (statistics.anova, statistics.mean_ranks, statistics.correlations):
        pd.testing.assert_frame_equal(statistic(seeds), statistic(table))


def test_a_correlation_of_five_models_is_no_surer_than_their_orders_allow():
    table = results(5)
    table["auroc"] = table["accuracy"] + table["auroc"] / 1000
    found = statistics.correlations(table).iloc[0]
    assert (found["p"] < 1e-20, found["p_over_models"]) == (True, pytest.approx(2 / 120, abs=0.004))


def test_correlations_are_pearsons_of_ranks():
    table = results(8)
    baseline = table.sort_values("accuracy")["model"].unique()[3]
    level = table.query("model == @baseline")["accuracy"].iloc[0]
    ours = statistics.correlations(table, baseline=baseline).set_index(["scope", "group", "measure"])
    for key, part in {
        ("overall", "", "ece"): table,
        ("baseline", "at or below", "accuracy"): table[table["accuracy"] <= level],
        ("baseline", "at or above", "accuracy"): table[table["accuracy"] >= level],
        ("detector", "d2", "accuracy"): table.query("detector == 'd2'"),
        ("training", "odd", "ece"): table.query("training == 'odd'"),
    }.items():
        assert ours.loc[key, "rho"] == pytest.approx(np.corrcoef(part[key[2]].rank(), part["auroc"].rank())[0, 1])
        assert ours.loc[key, "models"] == part["model"].nunique()


def test_feature_statistics():
    features = np.random.default_rng(0).normal(size=(90, 6)).clip(0) * np.arange(1, 7)
    values, norms = np.linalg.eigvalsh(np.cov(features.T, ddof=0)), np.linalg.norm(features, axis=1)
    expected = [
        values.sum(),
        values.sum() ** 2 / (values**2).sum(),
        100 * (features < 1e-3).mean(),
        norms.mean(),
        norms.std(),
    ]
    assert list(feature_statistics(torch.from_numpy(features).split(32)).values()) == pytest.approx(expected)


def test_the_calibration_error():
    # The first two share a bin, and a confidence of 1 is in the last.
    assert metrics.calibration_error([0.61, 0.65, 0.3, 1.0], [1, 0, 1, 0]) == pytest.approx((0.26 + 0.7 + 1) / 4)
    with pytest.raises(ValueError, match="probabilities"):
        metrics.calibration_error([2.5], [1])


def test_the_bootstrap_is_scipys():
    random = np.random.default_rng(0)
    scores = random.normal(1.5, 1, 200), random.normal(0, 1, 120)
    ours = metrics.bootstrap(*scores, resamples=2000)
    for name, tolerance in {"auroc": 0.006, "fpr95": 0.04}.items():
        peer = stats.bootstrap(
            scores,
            lambda a, b, name=name: getattr(metrics.evaluate(a, b), name),
            n_resamples=2000,
            method="percentile",
            random_state=0,
        )
        assert ours[name] == pytest.approx(tuple(peer.confidence_interval), abs=tolerance)


def test_rounding_is_no_effect():
    table = results()
    table["auroc"] = 87.3 + 0.1 * table["detector"].str[1].astype(int)
    assert statistics.anova(table)["share"].tolist() == [0, 100, 0, 0, 0, 0, 0, 0]
