"""`probe`, `analyse` and `explain`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

import trajkern
from trajkern.data import open_images
from trajkern.models import load_model


@pytest.fixture(autouse=True)
def deep_model(run):
    """With two blocks in a stage, so that there are updates."""
    arguments = {"layers": (2, 2, 1, 1), "zero_init_last": False}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **arguments)
    timm.models._hub.save_for_hf(model, "deep", model_args=arguments, safe_serialization=True)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def as_arrays(folder):
    images = open_images(folder)
    return np.stack([images.read(key) for key in images.keys]), np.unique(images.labels, return_inverse=True)[1]


def test_probe_reports_what_the_saved_classifier_gets(run):
    status, out, _ = run("probe train --model deep --test test --seeds 3 4 --out probes --table table.csv")
    assert (status, out.count("±")) == (0, 3)
    loaded = load_model("deep")
    test = trajkern.extract(loaded.model, open_images("test").batches(loaded.preprocess))
    accuracies = {(row["method"], row["seed"]): float(row["accuracy"]) for row in table("table.csv")}
    assert len(accuracies) == 8
    assert accuracies["updates", "3"] == 100 * trajkern.PathClassifier.load("probes").accuracy(test) > 90


def test_probe_reads_arrays_and_the_published_corruptions(run):
    images, labels = as_arrays("test")
    np.savez("test.npz", images=images, labels=labels)
    Path("C").mkdir()
    np.save("C/labels.npy", np.tile(labels, 5).astype(np.uint8))
    np.save("C/fog.npy", np.concatenate(4 * [images] + [0 * images]))
    assert run("probe train --model deep --test test.npz C --seeds 0 --table table.csv")[0] == 0
    accuracy = {row["test"]: float(row["accuracy"]) for row in table("table.csv") if row["method"] == "final"}
    assert accuracy["test.npz"] == accuracy["fog 1"] == accuracy["fog 4"] > 90
    assert accuracy["fog 5"] == pytest.approx(100 / 3)
    assert "| held out |" in run("probe test.npz --model deep --seeds 0")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("probe train/blue --model deep", "two classes"),
        ("probe train --model deep --test test/blue", "has no labels"),
        ("probe train --model deep --test other", "has the class 'teal'"),
        ("probe train --model model", "two blocks in a row of one width"),
        ("probe train --model deep --val train", "--val train must be apart from train"),
        ("probe train --model deep --val test --test test", "--test test must be apart from test"),
        ("probe floats.npz --model deep", "must be uint8"),
        ("probe unnamed.npz --model deep", "no array called images: it has x"),
        ("analyse cut.npz --model deep", "is damaged"),
        ("analyse train --model deep --max-images 6", "continuity test"),
        ("explain scorer nowhere.png", "cannot read nowhere.png"),
    ],
)
def test_errors_name_the_cause(run, line, message):
    shutil.copytree("test/blue", "other/teal")
    np.savez("floats.npz", images=np.zeros((9, 8, 8, 3)))
    np.savez("unnamed.npz", x=np.zeros(1))
    Path("cut.npz").write_bytes(Path("floats.npz").read_bytes()[:99])
    status, _, errors = run(line)
    assert status == 1
    assert message in errors


def test_numbered_labels_are_the_folders_of_those_numbers(run):
    images, labels = as_arrays("test")
    numbers = np.array([10, 2, 9])  # as names, they sort in another order
    for number, folder in zip(numbers, sorted(Path("train").iterdir()), strict=True):
        folder.rename(f"train/{number}")
    np.savez("test.npz", images=images, labels=numbers[labels])
    assert run("probe train --model deep --test test.npz --seeds 0 --table table.csv")[0] == 0
    assert float(table("table.csv")[0]["accuracy"]) > 90


def test_analyse_writes_tables_and_figures(run):
    status, out, _ = run("analyse train --model deep --max-images 60 --out made/here")
    assert status == 0
    assert "Analysed 60 images" in out
    assert [row["projected"] for row in table("made/here/profile.csv")] == ["False", "True", "False", "True", "True"]
    r2 = {row["condition"]: float(row["r2"]) for row in table("made/here/continuity.csv")}
    assert r2["matched"] == r2["distance_1"] > r2["shuffled"]
    assert all(Image.open(f"made/here/{name}.png").width > 500 for name in ("profile", "continuity"))


def test_explain_names_the_neighbours_even_when_they_have_gone(run):
    status, out, errors = run("explain scorer test/blue/0.png --neighbours 3 --out why.png")
    assert (status, errors, out.count(".../blue/")) == (0, "", 3)
    height = Image.open("why.png").height
    shutil.rmtree("train")
    assert run("explain scorer test/blue/0.png --neighbours 3 --out why.png")[:2] == (0, out)
    assert Image.open("why.png").height == height


def test_fit_with_a_path_head(run):
    assert run("fit train --model deep --path-head --out fused")[0] == 0
    assert run("score fused test/blue --out scores.csv")[0] == 0
    assert {row["label"] for row in table("scores.csv")} == {"blue"}
