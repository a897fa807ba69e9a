"""A detector that was written for release 0.1.0, with its names and import paths, still works."""

from dataclasses import field
from unittest.mock import patch

import pytest
import torch
from synthetic_paths import assert_close, create, pieces, sample
from trajkern.detectors.base import ComparesClasses, fit_together, score_together
from trajkern.detectors.gaussians import Gaussians
from trajkern.detectors.knn import FeatureBank
from trajkern.detectors.moments import ClassMoments
from trajkern.detectors.part import KINDS, height, walk
from trajkern.detectors.serialise import dump_detector, restore_detector
from trajkern.detectors.surprise import Transitions

import trajkern
from trajkern.detectors import Detector, Part, register, registry, stored, uses

TRAIN, VAL, TEST = sample(300, 0), sample(80, 1), sample(40, 2)


@pytest.fixture(autouse=True)
def _forget_new_detectors():
    with patch.dict(registry._DETECTORS), patch.dict(KINDS):
        yield


def test_the_example_of_the_earlier_manual():
    @register("feature-norm")
    class FeatureNorm(Detector):
        needs = ("features", "val")

        order: float = 2.0
        typical: float = stored()

        def finish(self, fitting):
            self.typical = float(fitting.val.features.norm(self.order, dim=1).median())

        def evaluate(self, batch):
            return -(batch.features.norm(self.order, dim=1) - self.typical).abs()

    detector = trajkern.create_detector("feature-norm", order=1).fit(TRAIN, VAL)
    expected = -(TEST.features.abs().sum(1) - VAL.features.abs().sum(1).median()).abs()
    assert_close(restore_detector(*dump_detector(detector)).score(TEST), expected)
    assert not detector.reads_all_of_train


def test_it_shares_the_packages_statistics():
    class Both(ComparesClasses):
        needs = ("logits",)

        gaussians: Gaussians = uses(lambda _: Gaussians(unit=True))
        bank: FeatureBank = uses(lambda _: FeatureBank())

        def evaluate(self, batch):
            return -batch[self.gaussians].distance - self.bank.kth_distance(batch, 50)

    both, mdspp, knn = detectors = Both(), create("mdspp"), create("knn")
    fit_together(detectors, TRAIN)
    assert (walk([both]), height(both)) == ([mdspp.gaussians.moments, mdspp.gaussians, knn.bank, both], 3)
    total, *terms = score_together(detectors, TEST)
    assert_close(total, sum(terms))
    assert isinstance(create("trajectory").transitions, Transitions)


def test_every_hook_of_a_part_is_called_when_overridden():
    calls = []

    class Mean(Part, kind="mean"):
        needs = ("features",)

        tag: int = field(default=0, compare=False)
        mean: torch.Tensor = stored()

        def start(self, fitting):
            self._moments = ClassMoments(fitting.layout["features"][0], fitting.device)

        def update(self, batch):
            self._moments.add(batch.features, torch.zeros_like(batch.classes))

        def finish(self, fitting):
            self.mean = self._moments.means[0].float()

        def evaluate(self, batch):
            return batch.features - self.mean

    def recording(name):
        return lambda self, *args: calls.append(name) or getattr(Mean, name)(self, *args)

    hooks = ["check_settings", "own_readings", "requirements", "adapt", "absorb", "identity", "start", "update"]
    hooks += ["simplify", "finish", "announce", "evaluate", "move", "stored_names"]
    recorder = type("Recorder", (Mean,), {name: recording(name) for name in hooks}, kind="recorder")

    class Distance(Detector):
        first: Part = uses(lambda _: recorder(tag=1))
        second: Part = uses(lambda _: recorder(tag=2))

        def evaluate(self, batch):
            return -(batch[self.first] + batch[self.second]).norm(dim=1) / 2

    detector = Distance().fit(pieces(TRAIN, 70))
    assert_close(detector.score(TEST), -(TEST.features - TRAIN.features.mean(0)).norm(dim=1))
    assert list(detector.first.state) == ["mean"]
    assert set(calls) == set(hooks)
    in_order = ["adapt", "start", "update", "simplify", "finish", "evaluate"]
    assert [name for name in calls if name in in_order] == in_order
