"""A cache that release 0.1.0 wrote is still found. The expected keys were recorded from that release."""

from pathlib import Path

import pytest

from trajkern.detectors import Detector, create_detector
from trajkern.study.config.detector_keys import detectors_key
from trajkern.study.config.detectors import _entry
from trajkern.study.config.digests import digest
from trajkern.study.config.spec import DetectorSpec

LINES = Path(__file__).with_name("released_keys.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize(("name", "untuned", "tuned"), [line.split() for line in LINES])
def test_a_detector_has_its_released_key(name, untuned, tuned):
    assert [_entry(DetectorSpec(name=name), tune).key for tune in (False, True)] == [untuned, tuned]


def test_renaming_or_moving_a_class_keeps_its_key():
    renamed = type("Renamed", (Detector,), {"kind": "msp", "__module__": "trajkern.elsewhere"})
    assert detectors_key([renamed()]) == detectors_key([create_detector("msp")])


@pytest.mark.parametrize("base", [Detector, type(create_detector("msp"))])
def test_a_users_class_is_keyed_by_its_own_name(base):
    class Own(base):
        pass

    assert detectors_key([Own()]) == digest([f"({Own!r},)"])
