"""A cache that release 0.1.0 wrote is still found. The expected keys were recorded from that release."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from trajkern.data import ImageSet
from trajkern.detectors import Detector, create_detector
from trajkern.study.config.detector_keys import detectors_key
from trajkern.study.config.detectors import _study_detector
from trajkern.study.config.digests import content_digests, digest
from trajkern.study.config.spec import DetectorSpec
from trajkern.study.config.splits import Split, Splits
from trajkern.study.running.cache import shards_of
from trajkern.study.running.plan import Plan

LINES = Path(__file__).with_name("released_keys.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize(("name", "untuned", "tuned"), [line.split() for line in LINES])
def test_a_detector_has_its_released_key(name, untuned, tuned):
    assert [_study_detector(DetectorSpec(name=name), tune).key for tune in (False, True)] == [untuned, tuned]


def test_renaming_or_moving_a_class_keeps_its_key():
    renamed = type("Renamed", (Detector,), {"kind": "msp", "__module__": "trajkern.elsewhere"})
    assert detectors_key([renamed()]) == detectors_key([create_detector("msp")])


@pytest.mark.parametrize("base", [Detector, type(create_detector("msp"))])
def test_a_users_class_is_keyed_by_its_own_name(base):
    class Own(base):
        pass

    assert detectors_key([Own()]) == digest([f"({Own!r},)"])


def test_the_files_have_their_released_names():
    images = ImageSet([0, 1], lambda key: Image.new("L", (2, 2), key), ["cat", "dog"])
    split = Split("all", images, content_digests(images, False))
    model = SimpleNamespace(key="model", spec=SimpleNamespace(fit_head=None))
    detectors = [_study_detector(DetectorSpec(name=name), False) for name in ("ats", "gram", "odin", "adascale")]
    splits = Splits(split, split, split, None, [split])
    plan = Plan(SimpleNamespace(seed=0, bootstrap=500), Path(), splits, [], detectors, [model], [])

    (shard,) = shards_of(split)
    fields = [None, *(reading for detector in detectors for reading in detector.readings((0.25,)))]
    paths = [plan.head_path(model), plan.result_path(model, None), plan.result_path(model, detectors[0])]
    paths += [plan.model_cache(model, "head")._path(shard, field) for field in fields]
    assert [path.as_posix() for path in paths] == [
        "results/head-913741b0bfa9ebc8.safetensors",
        "results/18eee1fcbec21a65.json",
        "results/bfb6886d936e55c6.json",
        "activations/model/0510ced758b5d0c2-pass.safetensors",
        "activations/model/0510ced758b5d0c2-mean-activation-ceb622ba7e79c384.safetensors",
        "activations/model/0510ced758b5d0c2-gram-sums-d0bee5193e6ffc87.safetensors",
        "activations/model/0510ced758b5d0c2-odin-logits-5d02c20922a7bac3.safetensors",
        "activations/model/0510ced758b5d0c2-adascale-features-4b9fd67ffe439909.safetensors",
    ]
    assert (plan.subjects, plan.entries) == ([model], detectors)  # the attributes' names in that release
