"""Whatever a detector saves loads equal, and a recipe that lacks states saves without its trajectory."""

import json
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_paths import create, sample

from trajkern.detectors import Detector, stored
from trajkern.detectors.framework.serialise import dump_detector, restore_detector
from trajkern.errors import MissingInputError

TRAIN = sample(100, 0)


class Keeper(Detector, kind="test-keeper"):
    needs = ("features",)

    option: Any = None
    value: Any = stored()


def keeping(value, **options):
    detector = Keeper(**options).fit(TRAIN)
    detector.value = value
    return detector


def reloaded(detector):
    description, tensors = dump_detector(detector)
    return restore_detector(json.loads(json.dumps(description)), tensors)


scalars = st.none() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["tensor", "op", "dict", "tuple"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner), max_leaves=6
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(values)
def test_plain_values_load_equal(value):
    assert repr(reloaded(keeping(value)).value) == repr(value)


def test_tensors_in_a_dict_are_saved_and_moved():
    value = {"means": {3: torch.ones(2), (4, "a"): (torch.zeros(1), np.int64(7))}}
    loaded = reloaded(keeping(value))
    torch.testing.assert_close(loaded.value, value)
    assert loaded.to("meta").value["means"][4, "a"][0].is_meta


def test_nested_settings_load_equal():
    assert reloaded(keeping(0, option=((1, 2), ("a",)))).option == ((1, 2), ("a",))


@pytest.mark.parametrize("value", [{1, 2}, {"rows": np.ones(2)}, [len]])
def test_other_values_are_refused_by_name(value):
    with pytest.raises(TypeError, match=r"test-keeper\.value.* which a file cannot hold"):
        dump_detector(keeping(value))


def test_a_dict_from_an_earlier_release_loads():
    description, tensors = dump_detector(keeping(None))
    description["parts"][0]["state"]["value"] = {"low": 1.5, "high": [2, 3]}
    assert restore_detector(description, tensors).value == {"low": 1.5, "high": [2, 3]}


@pytest.mark.parametrize("blocks", [0, 1])
@pytest.mark.parametrize("name", ["gated-shortfall", "gated-surprise"])
def test_with_fewer_than_two_states_a_recipe_drops_its_trajectory_term(name, blocks):
    short, test = TRAIN.replace(states=TRAIN.states[:blocks]), sample(20, 1)
    detector, never_gated = create(name).fit(short), create(name, gate=1e9).fit(TRAIN)
    assert torch.equal(detector.score(test.replace(states=None)), never_gated.score(test))
    assert torch.equal(reloaded(detector).score(test), detector.score(test))
    assert "states" in detector.fit(TRAIN).layout
    with pytest.raises(MissingInputError, match=r"two blocks|no states"):
        create("mds+trajectory").fit(short)
