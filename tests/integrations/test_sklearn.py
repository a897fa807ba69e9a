import numpy as np
import pytest
from synthetic_paths import classified, head

from trajkern.errors import MissingInputError, SmallDataWarning, UnsuitableDataWarning

checks = pytest.importorskip("sklearn.utils.estimator_checks")

from trajkern.integrations.sklearn import OutlierDetector  # noqa: E402

TRAIN, TEST, OOD = classified(3000, 0), classified(3000, 1), classified(200, 2, ood=True)


@pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")
@pytest.mark.filterwarnings("ignore::trajkern.errors.UnsuitableDataWarning")
@pytest.mark.parametrize("name", ["default", "knn", "mds", "mdspp"])
def test_check_estimator(name):
    results = checks.check_estimator(OutlierDetector(name), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")
@pytest.mark.parametrize("name", ["knn", "rmdspp", "ebo", "she", "vim", "react", "tempscale", "nnguide"])
def test_the_false_alarm_rate_holds_on_new_rows(name):
    estimator = OutlierDetector(name, 0.1, head=head()).fit(TRAIN.features.numpy(), TRAIN.labels.numpy())
    assert (estimator.predict(TEST.features.numpy()) == -1).mean() == pytest.approx(0.1, abs=0.035)
    # These OOD features are weak, but no farther from vim's subspace.
    assert (estimator.predict(OOD.features.numpy()) == -1).mean() > (0.3 if name == "vim" else 0.8)


def test_settings_and_class_names():
    names = np.array(["yew", "oak", "elm", "ash"])[TRAIN.labels]
    named, numbered = (OutlierDetector("rmds").fit(TRAIN.features, y) for y in (names, TRAIN.labels))
    assert np.array_equal(named.score_samples(TEST.features), numbered.score_samples(TEST.features))
    assert OutlierDetector(settings={"k": 3}).fit(TRAIN.features).detector_.neighbour == 3


def test_what_is_missing_is_named():
    with pytest.warns(SmallDataWarning, match="needs at least 99 calibration samples, but there are 10"):
        OutlierDetector("mds", 0.01).fit(TRAIN.features[:20, :3])
    for name, missing in [("trajectory", "states"), ("msp", "logits"), ("dice", "head")]:
        with pytest.raises(MissingInputError, match=missing):
            OutlierDetector(name).fit(TRAIN.features)


def test_fit_predict_keeps_the_classes():
    X, y = TRAIN.features.numpy(), TRAIN.labels.numpy()
    assert np.array_equal(OutlierDetector("rmds").fit_predict(X, y), OutlierDetector("rmds").fit(X, y).predict(X))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [1, 2, 3, 40])
@pytest.mark.parametrize("centre", [0, 5, 1e5])
def test_the_defaults_flag_far_points_in_any_direction(width, centre):
    fitted, new = np.random.default_rng(width).normal(centre, 1, (2, 600, width))
    estimator = OutlierDetector().fit(fitted)
    assert 0.005 < (estimator.predict(new) == -1).mean() < 0.12
    for far in (centre + 1000 * (new - centre) / abs(new - centre), new + 1000):
        assert (estimator.predict(far) == -1).all()


def test_a_detector_that_sees_only_directions_says_so_on_few_columns():
    with pytest.warns(UnsuitableDataWarning, match="knn sees only a vector's direction.* 2 columns"):
        OutlierDetector("knn").fit(np.random.default_rng(0).normal(5, 1, (200, 2)))


def test_the_defaults_fit_whatever_knn_did():
    rows = np.random.default_rng(0).normal(5, 1, (100, 4))
    assert np.array_equal(*(OutlierDetector().fit(rows, y).score_samples(rows) for y in (None, rows[:, 0])))
    for count, settings in [(2, None), (100, {"k": 79})]:
        with pytest.warns(UserWarning, match="rows|samples"):
            estimator = OutlierDetector(settings=settings).fit(rows[:count])
        assert estimator.predict(1000 * rows[:1]) == -1
