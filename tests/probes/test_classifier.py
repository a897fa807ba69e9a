"""Path probes on paths where it is known which layer holds the evidence."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from trajkern import Activations, NotFittedError, PathClassifier
from trajkern.errors import FileFormatError, MissingInputError, TooLittleDataError
from trajkern.io import storage
from trajkern.probes import Interval, compare
from trajkern.probes.mixing import Mixing


def paths(count, seed, evidence=1.0, classes=4):
    """Block 2's update has evidence that the features lack. Block 3 changes the width."""
    means = np.random.default_rng(0).normal(size=(2, classes, 12))
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    updates = random.normal(size=(3, count, 12)) * np.array([8, 1, 1])[:, None, None]
    updates[2] += evidence * means[0, labels]
    states = [*updates.cumsum(0), random.normal(size=(count, 5))]
    features = random.normal(size=(count, 12)) + 0.4 * means[1, labels]
    return Activations(features, states=states, labels=labels)


TRAIN, TEST = paths(400, 1), paths(1000, 2)


@pytest.fixture(scope="module")
def fitted():
    return PathClassifier().fit(TRAIN)


def test_the_informative_update_is_kept_and_helps(fitted):
    assert [probe.source for probe in fitted.fused.probes] == [("update", 2)]  # the other only guesses
    assert float(fitted.fused.mixing.weights.sum()) == pytest.approx(1)
    assert fitted.accuracy(TEST) > fitted.accuracy(TEST, fused=False) + 0.15


def test_useless_updates_cost_nothing():
    classifier, test = PathClassifier().fit(paths(400, 1, evidence=0)), paths(1000, 2, evidence=0)
    assert torch.equal(classifier.predict(test), classifier.predict(test, fused=False))


def test_the_baseline_matches_logistic_regression(fitted):
    peer = LogisticRegression().fit(TRAIN.features, TRAIN.labels).score(TEST.features, TEST.labels)
    assert fitted.accuracy(TEST, fused=False) == pytest.approx(peer, abs=0.02)


def test_the_probabilities_are_equations_8_and_9():
    random = torch.Generator().manual_seed(0)
    final, logits = (3 * torch.randn(50, 4, generator=random)).softmax(1), torch.randn(50, 2, 4, generator=random)
    path = 0.7 * (logits[:, 0] / 2).softmax(1) + 0.3 * (logits[:, 1] / 0.5).softmax(1)
    ambiguous = final.sort().values.diff()[:, -1:] <= 0.5
    assert 0 < ambiguous.sum() < 50
    mixing = Mixing(torch.tensor([0.7, 0.3]), torch.tensor([1, 2, 0.5]), alpha=0.4, sharpness=1, gate=0.5)
    torch.testing.assert_close(mixing(final.log(), logits).exp(), (0.6 * final + 0.4 * path).where(ambiguous, final))
    sharper = replace(mixing, sharpness=3)
    assert torch.equal(sharper(final.log(), logits).argmax(1), mixing(final.log(), logits).argmax(1))


def test_a_row_is_predicted_alone_as_in_a_batch(fitted):
    probabilities = fitted.predict_proba(TEST)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(TEST)))
    torch.testing.assert_close(fitted.predict_proba(TEST[7]), probabilities[7:8])
    assert torch.equal(fitted.predict(TEST), probabilities.argmax(1))
    assert fitted.predict_proba(TEST[:0]).shape == (0, 4)


def test_the_seed_alone_fixes_the_fit(fitted):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        again = PathClassifier().fit(TRAIN[start : start + 50] for start in range(0, 400, 50))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(again.predict_proba(TEST), fitted.predict_proba(TEST))
    assert not torch.equal(PathClassifier(seed=1).fit(TRAIN).predict_proba(TEST), fitted.predict_proba(TEST))


def test_val_sets_the_mixing_and_never_the_probes():
    with torch.inference_mode():
        helpful, useless = (PathClassifier().fit(TRAIN, paths(200, 3, evidence)).fused for evidence in (1, 0.4))
    assert helpful.mixing.alpha > useless.mixing.alpha
    first, second = ({probe.source: probe.weight for probe in fused.probes} for fused in (helpful, useless))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("names", [[7, -3, 10**12, 0], ["d", "ä", "b", "$"], [b"\xff", b"a", b"b", b"c"]])
@pytest.mark.parametrize("inputs", ["updates", "states", "ensemble"])
def test_any_labels_survive_a_file(names, inputs, tmp_path):
    train = TRAIN.replace(labels=np.array(names)[TRAIN.labels])
    classifier = PathClassifier(inputs).fit(train)
    classifier.save(tmp_path / "file")
    loaded = PathClassifier.load(tmp_path / "file")
    assert loaded.inputs == inputs
    assert loaded.classes.tolist() == sorted(names)
    assert torch.equal(loaded.predict_proba(TEST), classifier.predict_proba(TEST))
    assert loaded.accuracy(train) > 0.5
    with pytest.raises(FileFormatError, match="not a saved trajkern scorer"):
        storage.read_metadata(tmp_path / "file")


def test_two_classes_a_class_of_one_and_constant_states():
    train = paths(40, 1, evidence=3, classes=2)
    train.labels[0], train.states[0][:], train.states[1][:] = 9, 1, 1
    classifier = PathClassifier().fit(train)
    assert classifier.classes.tolist() == [0, 1, 9]
    assert classifier.predict_proba(train).isfinite().all()
    assert classifier.accuracy(train) > 0.7


@pytest.mark.parametrize(
    ("train", "val", "error", "message"),
    [
        (TRAIN.replace(labels=None), None, MissingInputError, "no labels, which the classifier needs"),
        (TRAIN.replace(states=None), None, MissingInputError, "no states"),
        (TRAIN.replace(states=TRAIN.states[2:]), None, MissingInputError, r"widths are \[12, 5\]"),
        (TRAIN[::4], None, TooLittleDataError, "two classes"),
        (TRAIN[:5], None, TooLittleDataError, "only 5 rows"),
        (TRAIN[:0], None, ValueError, "empty"),
        (TRAIN, paths(50, 3, classes=5), ValueError, "label 4 is not a class of train"),
        (TRAIN.replace(features=TRAIN.features.log()), None, ValueError, "row 0 of train has a NaN"),
    ],
)
def test_a_failed_fit_names_the_cause_and_changes_nothing(fitted, train, val, error, message):
    before = fitted.fused
    with pytest.raises(error, match=message):
        fitted.fit(train, val)
    assert fitted.fused is before


def test_bad_calls(fitted):
    with pytest.raises(NotFittedError):
        PathClassifier().predict(TEST)
    with pytest.raises(ValueError, match="widths"):
        fitted.predict(TEST.replace(states=TEST.states[1:]))
    with pytest.raises(ValueError, match="row 0 has a NaN"):
        fitted.predict(TEST.replace(features=TEST.features.log()))
    with pytest.raises(ValueError, match="no test label is a class of train: '0' against 0"):
        fitted.accuracy(TEST.replace(labels=TEST.labels.numpy().astype(str)))
    with pytest.raises(ValueError, match="costs"):
        PathClassifier(costs=[0])


def test_the_comparison_tells_the_method_from_its_controls():
    result = compare(TRAIN, {"a": TEST, "b": paths(300, 4)}, seeds=[0, 1, 2])
    assert result.accuracies["a"]["updates"][1] == PathClassifier(seed=1).fit(TRAIN).accuracy(TEST)
    assert result.gain("states").mean > 0.1  # there the first block's noise hides the evidence
    assert result.gain("ensemble").mean == pytest.approx(result.gain().mean, abs=0.03)
    gain, peer = result.gain("final", ["b"]), stats.ttest_rel(*map(result.accuracies["b"].get, ("updates", "final")))
    assert (gain.mean - gain.half_width, gain.mean + gain.half_width) == pytest.approx(peer.confidence_interval())
    assert str(gain) in str(result)
    assert math.isnan(Interval.over([0.1]).half_width)
    assert str(Interval.over([0.1])) == "+10.00"
