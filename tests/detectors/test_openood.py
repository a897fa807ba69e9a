"""Per-sample scores against OpenOOD's own, within 1e-4 of the largest."""

from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close
from torch import nn

import trajkern
from trajkern import Activations

FEATURES, IMAGES, MORE = (
    np.load(Path(__file__).parent / "reference" / f"openood_{name}.npz")
    for name in ("reference", "conv_reference", "more_reference")
)
CIFAR_STD = (0.2470, 0.2435, 0.2616)
CASES = {
    **{name: (name, {}) for name in ("msp", "mls", "ebo", "klm", "gen", "mds", "rmds", "knn", "she", "gradnorm")},
    **{name: (name, {}) for name in ("ash", "react", "dice", "scale", "fdbd")},
    "tempscale": ("tempscale", {"temperature": 0.9300376176834106}),  # where OpenOOD's fit stops
    "mahapp": ("mdspp", {}),
    "she_euclidean": ("she", {"metric": "euclidean"}),
    "she_cosine": ("she", {"metric": "cosine"}),
    "vim": ("vim", {"dim": 24}),
    "nnguide": ("nnguide", {"fraction": 1}),
    "fdbd_featnorm": ("fdbd", {"distance_as_normalizer": False}),
}


def acts(split):
    features = FEATURES[f"{split}_features"]
    return Activations(features, features @ FEATURES["W"].T + FEATURES["b"], labels=FEATURES.get(f"{split}_labels"))


def fitted(name, **settings):
    return trajkern.create_detector(name, **settings).fit(acts("train"), acts("val"), (FEATURES["W"], FEATURES["b"]))


def network():
    layers = [nn.Conv2d(*IMAGES[f"{name}_weight"].shape[1::-1], 3, padding=1) for name in ("conv1", "conv2")]
    layers.append(nn.Linear(*IMAGES["W"].shape[::-1]))
    for layer, names in zip(
        layers, [("conv1_weight", "conv1_bias"), ("conv2_weight", "conv2_bias"), "Wb"], strict=True
    ):
        layer.weight.data, layer.bias.data = (torch.from_numpy(IMAGES[name]) for name in names)
    first, second, head = layers
    return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def recorded(detector, split):
    batch = IMAGES[f"{split}_images"], IMAGES.get(f"{split}_labels")
    return trajkern.extract(network(), [batch], layers=list("0123"), readings=detector.readings)


def test_only_the_peers_bug_is_left_out():
    assert {key.removesuffix("_metrics") for key in FEATURES if key.endswith("_metrics")} - set(CASES) == {
        "nnguide_subset"
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", CASES)
def test_scores_and_metrics(key):
    detector = fitted(CASES[key][0], **CASES[key][1])
    for split in ("id", "ood"):
        assert_close(detector.score(acts(split)), FEATURES[f"{key}_{split}"])
    auroc, _, fpr95, *aupr = astuple(trajkern.metrics.evaluate(FEATURES[f"{key}_id"], FEATURES[f"{key}_ood"]))
    assert [fpr95, auroc, *aupr] == pytest.approx(FEATURES[f"{key}_metrics"][:4])


@pytest.mark.parametrize(("key", "settings"), [("relation", {}), ("relation_power4", {"power": 4})])
def test_relation(key, settings):
    detector = fitted("relation", **settings)
    for split in ("id", "ood"):
        assert_close(detector.score(acts(split)), MORE[f"{key}_{split}"])


def test_residual_on_the_rows_that_openood_fits_it_on():
    detector = trajkern.create_detector("residual", dim=24).fit(acts("val"), head=(FEATURES["W"], FEATURES["b"]))
    for split in ("id", "ood"):
        assert_close(detector.score(acts(split)), MORE[f"residual_{split}"])


def test_the_fitted_temperature_is_the_optimum_that_openood_stops_short_of():
    assert fitted("tempscale").fitted_temperature == pytest.approx(0.634343, abs=2e-6)


@pytest.mark.parametrize(("key", "settings"), [("odin", {}), ("odin_t10", {"temperature": 10, "epsilon": 0.0028})])
def test_odin(key, settings):
    detector = trajkern.create_detector("odin", std=CIFAR_STD, **settings)
    detector.fit(recorded(detector, "train"))
    for split in ("id", "ood"):
        # Far tighter, as at T = 1,000 the whole effect of the step is under 1e-4.
        assert_close(detector.score(recorded(detector, split)), IMAGES[f"{key}_{split}"], 5e-7)


def test_gram():
    detector, held_out = trajkern.create_detector("gram"), IMAGES["gram_holdout_mask"].astype(bool)
    train = recorded(detector, "train")
    detector.fit(train[~held_out], train[held_out])
    assert_close(detector.normalisers, IMAGES["gram_layer_norm"])
    for split in ("id", "ood"):
        assert_close(detector.score(recorded(detector, split)), IMAGES[f"gram_{split}"].ravel())
