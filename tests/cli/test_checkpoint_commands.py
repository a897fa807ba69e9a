"""The commands rebuild the network and the preprocessing of the fit, or say that they guess."""

import csv
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torchvision import transforms

from trajkern import Scorer
from trajkern.cli.saved import open_scorer
from trajkern.data import ImageBatches, find_images
from trajkern.models import load_model

SMALL = "--architecture test_resnet --model-argument img_size=32 --detector knn"


def scores():
    with Path("scores.csv").open(encoding="utf-8") as file:
        return [float(row["score"]) for row in csv.DictReader(file)]


def fit_in_python(model, preprocess, count=20):
    """Returns a scorer, and its scores for the folder test/blue."""
    train, val = find_images("train").paths[:count], find_images("test/=red").paths[:5]
    scorer = Scorer(model, "knn", 0.2, k=2).fit(ImageBatches(train, preprocess), ImageBatches(val, preprocess))
    (batch,) = ImageBatches(find_images("test/blue").paths, preprocess)
    return scorer, pytest.approx(scorer(batch.inputs).score.tolist(), abs=1e-5)


def resnet(**arguments):
    return timm.create_model("test_resnet", num_classes=3, zero_init_last=False, **arguments)


def test_fit_says_which_weights_it_took_and_score_takes_the_same(run):
    torch.save({"state_dict": resnet().state_dict(), "state_dict_ema": resnet().state_dict()}, "last.pt")
    assert (
        "warning: last.pt has a moving average"
        in run(f"fit test --model last.pt {SMALL} --false-alarm-rate 0.2 --out average")[2]
    )
    assert "average" not in run(f"fit test --model last.pt {SMALL} --false-alarm-rate 0.2 --no-ema --out raw")[2]
    for name in ("average", "raw"):
        assert run(f"score {name} train --out scores.csv")[::2] == (0, "")
    assert "other weights" in run("score raw test/blue --ema --out scores.csv")[2]
    assert "fitted with img_size=32" in run("score raw test/blue --model-argument img_size=40 --out scores.csv")[2]


def test_the_advice_to_pass_val_is_one_line_and_score_repeats_it(run):
    status, _, errors = run("fit train --model model --detector knn --no-fit-head --out own")
    (line,) = errors.splitlines()
    assert (status, line.startswith("trajkern: warning: "), "--val" in line) == (0, True, True)
    assert line.replace("trajkern: warning:", "From the fit:") in run("score own test/blue --out scores.csv")[1]


def test_grey_images_go_in(run):
    torch.save(resnet(in_chans=1).state_dict(), "grey.pt")
    assert "takes grey images" in run(f"fit train --model grey.pt {SMALL} --out grey")[2]
    assert run("score grey test/blue --out scores.csv")[::2] == (0, "")
    assert run("explain grey test/blue/0.png")[0] == 0


def test_a_file_from_python_brings_its_preprocessing_or_the_guess_is_named(run):
    own = transforms.Compose([transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(0.3, 0.4)])
    scorer, expected = fit_in_python(load_model("model").model, own)
    scorer.save("with", preprocess=own)
    scorer.save("without")
    assert run("score with test/blue --model model --out scores.csv")[::2] == (0, "")
    assert scores() == expected
    status, _, errors = run("score without test/blue --model model --out scores.csv")
    assert status == 0
    assert "preprocessing of model is a guess" in errors


def test_a_file_of_an_earlier_release_keeps_the_raw_weights(run):
    raw = resnet()
    torch.save({"state_dict": raw.state_dict(), "state_dict_ema": resnet().state_dict()}, "last.pt")
    scorer, expected = fit_in_python(raw, load_model("last.pt", "test_resnet", ema=False).preprocess)
    scorer.save("old", {"model": "last.pt", "architecture": "test_resnet"})
    assert run("score old test/blue --out scores.csv")[::2] == (0, "")
    assert scores() == expected


@pytest.mark.slow
def test_transform_input_is_kept_and_is_off_in_a_file_of_an_earlier_release(run):
    model = torchvision.models.googlenet(init_weights=False, num_classes=3)
    torch.save(model.state_dict(), "net.pt")
    scorer, expected = fit_in_python(model, torchvision.models.GoogLeNet_Weights.DEFAULT.transforms())
    scorer.save("old", {"model": "net.pt", "architecture": "torchvision/googlenet.IMAGENET1K_V1"})
    assert run("score old test/blue --out scores.csv")[::2] == (0, "")
    assert scores() == expected

    chosen = "--model-argument transform_input=true --model-argument crop_size=64 --model-argument resize_size=64"
    assert "transform_input" not in run(f"fit train --model net.pt --architecture googlenet {chosen} --out new")[2]
    loaded = open_scorer(Path("new"), torch.device("cpu"))[1]
    assert loaded.model.transform_input
