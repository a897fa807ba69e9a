"""The mistakes of a new user. Each error keeps its type, and names the next step."""

import re
import string
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from trajkern import Scorer, create_detector, list_detectors
from trajkern.cli import main
from trajkern.core.errors import CalibrationError, hint
from trajkern.models import Recorder, load_model

IMAGES, LABELS = torch.randn(80, 3, 6, 6, generator=torch.Generator().manual_seed(0)), torch.arange(80) % 2
VECTORS = IMAGES.flatten(1)[:, :4]
DETECTORS = list_detectors()


@pytest.fixture(scope="module")
def scorer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    return Scorer(model, "knn", fit_head=False, k=2).fit([IMAGES[:40]], [IMAGES[40:]])


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda _: Scorer("resnet18"), TypeError, "load_model('resnet18').model"),
        (lambda _: Scorer(nn.Linear), TypeError, "an instance of Linear"),
        (lambda s: Scorer(s.model.state_dict()), TypeError, "load_state_dict"),
        (lambda s: Scorer(SimpleNamespace(model=s.model)), TypeError, "pass its .model"),
        (lambda s: Recorder(SimpleNamespace(model=s.model)), TypeError, "pass its .model"),
        (lambda _: Scorer(None, 0.05), TypeError, "pass false_alarm_rate=0.05"),
        (lambda _: Scorer(None, false_alarm=0.05), TypeError, "did you mean 'false_alarm_rate'?"),
        (lambda s: setattr(s, "false_alarm_rate", 0.001), CalibrationError, "calibrate on more"),
        (lambda _: Scorer(None).fit(VECTORS, 40 * ("cat", "dog")), ValueError, "fit((vectors, labels))"),
        (lambda _: Scorer(None).fit(VECTORS).calibrate(VECTORS[:, :2]), ValueError, "the calibration data has 2"),
        (lambda s: Scorer.load(s.model, "file"), TypeError, "Scorer.load(path, model)"),
        (lambda _: create_detector("kNN"), ValueError, "did you mean 'knn'?"),
        (lambda _: create_detector("Max-Logit+trajectory"), ValueError, "did you mean 'mls'?"),
        (lambda _: create_detector("banana"), ValueError, "'banana'; choose from"),
        (lambda _: create_detector("default", epoch=1), TypeError, "did you mean 'epochs'?"),
        (lambda s: s(Image.new("RGB", (6, 6))), TypeError, "preprocess(image)"),
        (lambda s: s([Image.new("RGB", (6, 6))]), TypeError, "preprocess(image)"),
        (lambda s: s(Path("cat.jpg")), TypeError, "open_images"),
        (lambda s: s(DataLoader(IMAGES)), TypeError, "one batch at a time"),
        (lambda s: s(IMAGES[0]), ValueError, "x[None]"),
        (lambda s: Scorer(s.model).fit("train"), TypeError, "open_images"),
        (lambda s: Scorer(s.model).fit(Path("train")), TypeError, "open_images"),
        (lambda s: Scorer(s.model).fit(IMAGES, LABELS), TypeError, "[(inputs, labels)]"),
        (lambda s: Scorer(s.model).fit((IMAGES, LABELS)), ValueError, "[(inputs, labels)]"),
        (lambda s: Scorer(s.model).fit([(IMAGES, torch.eye(2)[LABELS])]), ValueError, "argmax(1)"),
        (lambda _: Scorer(None).fit(VECTORS, LABELS), ValueError, "fit((vectors, labels))"),
        (lambda _: Scorer(None).fit(VECTORS.numpy(), 40 * ["cat", "dog"]), ValueError, "fit((vectors, labels))"),
        (lambda _: Scorer(None).fit(VECTORS[:10]), CalibrationError, "at least 38 samples, not 10"),
        (lambda _: Scorer(None).fit((VECTORS, torch.arange(80))), CalibrationError, "not measurements or ids"),
    ],
)
def test_an_error_in_python_names_the_next_step(scorer, mistake, kind, advice):
    with pytest.raises(kind, match=re.escape(advice)):
        mistake(scorer)


def test_the_number_of_samples_that_the_error_asks_for_is_enough():
    assert Scorer(None, "knn", k=1).fit(VECTORS[:38]).calibration_size == 19


@pytest.mark.filterwarnings("ignore::trajkern.errors.InputMismatchWarning")
@pytest.mark.parametrize("shape", [(6, 6, 3), (1, 6, 6, 3), (1, 1, 6, 6)])
def test_a_model_that_fails_on_raw_pixels_is_explained_by_the_fits_inputs(scorer, shape):
    with pytest.raises(RuntimeError, match=rf"uint8 of shape {re.escape(str(shape))}.*fit it was float32.*preprocess"):
        scorer(np.zeros(shape, np.uint8))


@pytest.mark.parametrize("error", [RuntimeError("the model's own"), torch.OutOfMemoryError("full")])
def test_a_failure_that_the_shape_does_not_explain_is_left_as_it_is(scorer, error):
    def fail(*_):
        raise error

    with scorer.model[0].register_forward_hook(fail), pytest.raises(RuntimeError) as caught:
        scorer(IMAGES[:2])
    assert caught.value is error


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("fit x.npy --out new --detecter knn", 2, "did you mean '--detector'?"),
        ("fit x.npy --out new --colour red", 2, "see trajkern fit --help"),
        ("fit x.npy --out new --false-alarm-rate 5%", 2, "such as 0.05"),
        ("fit x.npy --out new --device gpu", 2, "Leave out --device"),
        ("fit x.npy --out nowhere/new", 1, "there is no folder nowhere"),
        ("fit x.npy --out new", 1, "--val"),
        ("score . scorer.safetensors --out new", 1, "trajkern score FILE DATA"),
        ("score labels.csv x.npy --out new", 1, "`trajkern fit` or Scorer.save wrote"),
        ("fit x.npy --labels labels.csv --out new", 1, "numpy.save"),
        ("report .", 1, "results.csv"),
        ("study . --out new", 1, "where a file is needed"),
    ],
)
def test_an_error_of_a_command_names_the_next_step(tmp_path, monkeypatch, capsys, line, status, advice):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", VECTORS[:10].numpy())
    Path("labels.csv").write_text(5 * "cat\ndog\n", "utf-8")
    try:
        found = main(line.split())
    except SystemExit as exit:
        found = exit.code
    assert found == status
    assert advice in capsys.readouterr().err.splitlines()[-1]


def test_a_failed_download_names_the_model(monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError("check your connection")

    monkeypatch.setattr("timm.create_model", offline)
    with pytest.raises(FileNotFoundError, match=r"weights of resnet34 must be downloaded.*your connection"):
        load_model("resnet34")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sampled_from([name for name in DETECTORS if len(name) > 3]), st.sampled_from(string.digits), st.data())
def test_a_name_with_one_wrong_letter_gets_a_suggestion(name, letter, data):
    place = data.draw(st.integers(0, len(name) - 1))
    assert hint(name[:place] + letter + name[place + 1 :], [name, "unrelated"]) == f"did you mean {name!r}?"


def test_only_a_close_name_is_suggested():
    assert hint("nkn", DETECTORS) == "did you mean 'knn'?"
    assert [hint(word, DETECTORS, "") for word in ("banana", "svm", "forest", "best", "")] == 5 * [""]
    assert hint("colour", ["seed", "cache"]) == "choose from cache, seed"
    assert hint("colour", DETECTORS).endswith(" more")
