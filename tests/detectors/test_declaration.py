"""Sharing, saving and progress all work from what a detector declares."""

import inspect
import re
from collections import Counter

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close, create, pieces, sample
from torch import Tensor

import trajkern
from trajkern import ops
from trajkern.core import progress
from trajkern.detectors import Detector, register, stored
from trajkern.detectors.framework import component_base, registry
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.detectors.statistics import moments, routes
from trajkern.errors import MissingInputError

TRAIN, VAL, TEST = sample(300, 0), sample(80, 1), sample(40, 2)


@pytest.fixture
def calls(monkeypatch):
    counter = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: counter.update([name]) or original(*args, **kwargs))

    count(moments.ClassMoments, "add")
    count(routes, "fit_surprise")
    count(ops.Mahalanobis, "__init__")
    count(ops.Mahalanobis, "nearest_and_background")
    count(ops.KnnBank, "kth_distance")
    return counter


@pytest.fixture
def clipped_energy(monkeypatch):
    """A detector from outside the package, which uses the head and fits on `val`."""
    monkeypatch.setattr(registry, "_DETECTORS", dict(registry._DETECTORS))

    @register("clipped")
    class ClippedEnergy(Detector):
        needs = ("features", "head", "val")

        percentile: float = 90

        head: list[Tensor] = stored()
        limit: float = stored()

        def finish(self, fitting):
            self.head = list(fitting.head)
            self.limit = float(np.percentile(fitting.val.features.cpu(), self.percentile))

        def evaluate(self, batch):
            return torch.nn.functional.linear(batch.features.clamp_max(self.limit), *self.head).logsumexp(1)

    yield
    del component_base.KINDS["clipped"]


def test_the_registry_lists_the_detectors():
    assert {"msp", "mds", "rmds", "mdspp", "rmdspp", "xmds", "knn", "trajectory", "default"} <= set(
        trajkern.list_detectors()
    )
    with pytest.raises(ValueError, match="already"):
        register("knn")(Detector)


@pytest.mark.parametrize("name", trajkern.list_detectors(conditional=True))
def test_a_detectors_docstring_says_what_it_scores_and_lists_its_settings(name):
    detector = trajkern.create_detector(name)
    text = inspect.cleandoc(type(detector).__doc__)
    assert text.startswith("Scores ")
    assert re.findall(r"^    (\w+): ", text, re.M) == list(detector.settings)


def test_shared_statistics_are_fitted_and_evaluated_once(calls):
    names = ["mdspp", "rmdspp", "knn", "trajectory", "mdspp+trajectory", "knn+trajectory", "mdspp"]
    detectors = [create(name) for name in names]
    trajkern.fit_together(detectors, pieces(TRAIN, 50), VAL)
    assert (calls["add"], calls["__init__"], calls["fit_surprise"]) == (1, 1, 1)
    calls.clear()
    together = trajkern.score_together(detectors, TEST)
    assert calls == {"nearest_and_background": 1, "kth_distance": 1}
    for name, scores in zip(names, together, strict=True):
        assert_close(scores, create(name).fit(TRAIN, VAL).score(TEST), 1e-5)


def test_fitting_one_again_leaves_those_it_shared_with():
    first, second = create("mdspp"), create("rmdspp")
    trajkern.fit_together([first, second], TRAIN)
    expected = second.score(TEST)
    first.fit(VAL)
    assert torch.equal(second.score(TEST), expected)


@pytest.mark.parametrize("name", ["knn", "trajectory", "knn+trajectory", "default"])
def test_every_setting_changes_the_scores(name):
    other = {"k": np.int64(3), "width": 6, "hidden": 5, "epochs": 1, "weight": 2.0, "gate": -1.0}
    detector = create(name).fit(TRAIN, VAL)
    for setting in detector.setting_names():
        changed = detector.with_settings(**{setting: other[setting]}).fit(TRAIN, VAL)
        assert not torch.allclose(changed.score(TEST), detector.score(TEST)), setting


def test_the_seed_changes_the_fit():
    first, second = (create("default").fit(TRAIN, seed=seed).score(TEST) for seed in (0, 1))
    assert not torch.allclose(first, second)


@pytest.mark.usefixtures("clipped_energy")
def test_a_new_detector_is_one_class():
    weight, bias = np.linspace(-1, 1, 80).reshape(4, 20), np.arange(4.0)
    detector = create("clipped", percentile=70).fit(TRAIN, VAL, (weight, bias))
    logits = np.minimum(TEST.features.numpy(), np.percentile(VAL.features, 70)) @ weight.T + bias
    assert_close(detector.score(TEST), np.log(np.exp(logits).sum(1)))

    fused = create("clipped+trajectory", percentile=70).fit(TRAIN, head=(weight, bias))
    weight *= 2  # the detector has its own copy
    assert_close(detector.score(TEST), np.log(np.exp(logits).sum(1)))
    assert torch.equal(restore_detector(*dump_detector(fused)).score(TEST), fused.score(TEST))
    with pytest.raises(MissingInputError, match="head="):
        create("clipped").fit(TRAIN)
    with pytest.raises(ValueError, match="head takes 5 features, but these have 20"):
        create("clipped").fit(TRAIN, head=(weight[:, :5], bias))


@pytest.mark.parametrize("wanted", [True, False])
def test_fitting_shows_progress_on_a_terminal(wanted, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    create("trajectory").fit(TRAIN, progress=wanted)
    assert ("Fitting the trajectory" in capsys.readouterr().err) == wanted
