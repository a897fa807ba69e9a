"""The calls that OpenOOD's Evaluator makes, in its order."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close
from tiny_net import TinyNet, batches, images, outliers

import trajkern
from trajkern.errors import MissingInputError, NotFittedError

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def loader(pairs):
    return [{"data": pixels, "label": labels, "data_aux": pixels} for pixels, labels in pairs]


ID = {split: loader(batches(130, seed)) for seed, split in enumerate(["train", "val", "test"])}
OOD = {"val": loader([(outliers(40) / 4, torch.full((40,), -1))]), "near": {}, "far": {}}


@pytest.fixture
def create(openood):
    return import_module("trajkern.integrations.openood").OpenOodPostprocessor


def test_its_signature_is_as_released(create):
    assert create.__init__.__defaults__ == ("default",)
    assert create.__init__.__kwdefaults__ == {"tune": True, "layers": None, "seed": 0}


@pytest.mark.parametrize("name", [*trajkern.list_detectors(), "knn+trajectory"])
def test_every_detector(name, create, openood):
    net, postprocessor = TinyNet().train(), create(name)  # the Evaluator calls eval() only after setup
    assert isinstance(postprocessor, openood.postprocessors.BasePostprocessor)
    assert postprocessor.setup(net, ID, OOD) is None
    assert not postprocessor.APS_mode or postprocessor.hyperparam_search_done
    pred, conf, label = postprocessor.inference(net.eval(), ID["test"], progress=False)

    detector = postprocessor.detector.with_settings()
    train, val, test = (trajkern.extract(net, each, readings=detector.readings) for each in ID.values())
    assert_close(torch.from_numpy(conf), detector.fit(train, val, tuple(net.head.parameters())).score(test))
    assert np.array_equal(pred, test.logits.argmax(1))
    assert np.array_equal(label, test.labels)


def test_it_tunes_what_was_not_given(create):
    net, tuned, untuned = TinyNet(), create("gen", top_m=2), create("gen", tune=False)
    tuned.setup(net, ID, OOD)
    untuned.setup(net, ID, {})
    sets = (trajkern.extract(net, each) for each in (ID["train"], ID["val"], OOD["val"]))
    best = trajkern.tune(trajkern.create_detector("gen", top_m=2), *sets, grid=tuned.args_dict).best
    assert (list(tuned.args_dict), tuned.detector.settings) == (["gamma"], best.settings)
    assert untuned.get_hyperparam() == [0.1, 100]
    with pytest.raises(MissingInputError, match="tune=False"):
        create("gen").setup(net, ID, {})


def test_new_values_need_a_new_setup(create):
    net, postprocessor = TinyNet(), create("knn")
    postprocessor.setup(net, ID, OOD)
    postprocessor.set_hyperparam([3])
    with pytest.raises(NotFittedError, match="setup"):
        postprocessor.postprocess(net, images(3)[0])
    postprocessor.setup(net, ID, OOD)
    assert postprocessor.detector.neighbour == 3


def test_a_detector_that_learns_nothing_does_not_run_the_whole_training_set(create):
    train = iter(100 * ID["train"])
    create("gen").setup(TinyNet(), ID | {"train": train}, OOD)
    create("react", tune=False).setup(TinyNet(), ID | {"train": train}, OOD)
    assert len(list(train)) > 150


@pytest.mark.skipif(find_spec("openood") is not None, reason="OpenOOD is installed")
def test_without_the_package():
    with pytest.raises(ModuleNotFoundError, match="pip install git"):
        import_module("trajkern.integrations.openood")


@pytest.mark.parametrize("name", ["gen", "gen+trajectory"])
def test_a_setting_changed_on_a_detector_is_not_tuned(name, create):
    assert list(create(trajkern.create_detector(name, top_m=2)).args_dict) == ["gamma"]


def test_an_edited_grid_is_searched_and_a_fixed_setting_keeps_the_fallback(create):
    edited, fixed = create("knn"), create("vim+react", percentile=90)
    edited.args_dict["k"] = [3, 5]
    for postprocessor in (edited, fixed):
        postprocessor.setup(TinyNet(), ID, OOD)
    assert edited.get_hyperparam() in ([3], [5])
    assert fixed.get_hyperparam() == [None]
