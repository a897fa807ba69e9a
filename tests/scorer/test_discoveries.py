"""What a scorer says of a whole batch: `discoveries` and `ood_share`."""

import numpy as np
import pytest
import torch
from blobs import BlobNet, blobs

from trajkern import Monitor, Scorer
from trajkern.errors import CalibrationWarning, SmallDataWarning

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def fitted(count=600, **options):
    return Scorer(None, "mds", **options).fit(blobs(range(3), 600, 0), blobs(range(3), count, 1))


def batch(inside, outside, seed=2, spread=1.6):
    return torch.cat([blobs(range(3), inside, seed)[0][0], blobs(range(3), outside, 1000 + seed, spread=spread)[0][0]])


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("rate", [0.05, 0.1, 0.4])
def test_the_flags_are_those_of_statsmodels_on_the_plain_p_values(per_class, rate):
    multitest = pytest.importorskip("statsmodels.stats.multitest")
    scorer, rows = fitted(per_class=per_class), batch(150, 61, spread=1.4)
    expected = multitest.multipletests(scorer(rows).p_value.numpy(), rate, "fdr_bh")[0]
    share = scorer.ood_share(scorer(rows))
    scorer.confidence = 0.99
    assert scorer.discoveries(scorer(rows), rate).tolist() == expected.tolist()
    assert scorer.discoveries(map(scorer, rows.split(64)), rate).tolist() == expected.tolist()
    assert scorer.ood_share(map(scorer, rows.split(64))) == share
    assert 0 < expected.sum() < len(rows)


@pytest.mark.parametrize("per_class", [False, True])
def test_the_false_discovery_rate_holds_and_the_share_is_found(per_class):
    scorer, results = fitted(per_class=per_class), []
    for seed in range(10, 70):
        out = scorer.calibrate(blobs(range(3), 300, 100 + seed))(batch(140, 60, seed))
        flags = scorer.discoveries(out, 0.2)
        results.append(
            (flags[:140].sum() / flags.sum().clamp_min(1), flags[140:].float().mean(), scorer.ood_share(out))
        )
    false, caught, share = np.mean(results, 0)
    assert 0.1 < false < 0.17  # the ID share times the rate is 0.14
    assert caught > 0.9
    assert 0.26 < share < 0.32


@pytest.mark.parametrize("count", [1, 2, 10])
def test_a_few_far_inputs_are_all_ood(count):
    scorer = fitted()
    assert scorer.ood_share(scorer(batch(0, count, spread=5))) == 1


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
def test_the_share_counts_inputs_of_a_class_that_no_sample_was_predicted_as():
    scorer = Scorer(BlobNet(), "knn", per_class=True).fit(blobs(range(3), 600, 0), blobs(range(3), 900, 1))
    out = scorer(torch.cat([blobs(range(3), 300, 2)[0][0], blobs([4, 5], 300, 3)[0][0]]))
    assert (out.label[300:] >= 4).all()
    assert scorer.ood_share(out) == pytest.approx(0.5, abs=0.08)


def test_a_calibration_set_that_is_too_small_is_named():
    scorer = fitted(30)
    with pytest.warns(SmallDataWarning, match=r"none of the 5 inputs could .* takes 499 samples, and there are 30"):
        assert not scorer.discoveries(scorer(blobs(range(3), 5, 2, spread=0.5)[0][0]), 0.01).any()
    rows = torch.cat([blobs(range(3), 98, 2, spread=0.5)[0][0], batch(0, 2, spread=5)])
    with pytest.warns(SmallDataWarning, match=r"2 of 100 inputs score below every sample.* takes 499 samples"):
        assert not scorer.discoveries(scorer(rows)).any()
    scorer = fitted(499)
    assert scorer.discoveries(scorer(rows)).nonzero().flatten().tolist() == [98, 99]


@pytest.mark.filterwarnings("error:these outputs")
@pytest.mark.parametrize("options", [{}, {"per_class": True, "confidence": 0.9}])
def test_another_scorers_outputs_are_named(options):
    scorer, rows = fitted(**options), batch(50, 5)
    rows[0] = torch.nan
    other = Scorer(None, "knn").fit(blobs(range(3), 600, 0))
    with pytest.warns(UserWarning, match="NaN"):
        own, others = scorer(rows), other(rows)
    for use in (scorer.discoveries, scorer.ood_share, lambda out: Monitor(scorer).update(out)):
        use(own)
        with pytest.warns(CalibrationWarning, match="If they are another scorer's"):
            use(others)


def test_a_risk_is_not_taken_for_a_confidence():
    with pytest.raises(ValueError, match=r"for a risk of 0\.05, pass 0\.95"):
        Scorer(None, confidence=0.05)


def test_bad_arguments_are_refused():
    scorer = fitted()
    out = scorer(batch(5, 5))
    with pytest.raises(ValueError, match="false_discovery_rate"):
        scorer.discoveries(out, 10)
    with pytest.raises(TypeError, match="what the scorer returned"):
        scorer.discoveries(out.p_value)
    with pytest.raises(TypeError, match="not a dict"):
        scorer.discoveries(vars(out))
    with pytest.raises(ValueError, match="no inputs"):
        scorer.ood_share([])
    assert scorer.discoveries([]).shape == (0,)
