"""The commands with a pretrained model on real images."""

import csv
import shutil
from pathlib import Path

import pytest
from shared_data import DATA, needs_data

from trajkern import list_detectors
from trajkern.cli import main
from trajkern.cli.commands import demo
from trajkern.models import load_model

MODEL = "resnet18.a1_in1k"


@pytest.fixture(autouse=True, scope="module")
def weights():
    try:
        load_model(MODEL)
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_the_demo_separates_the_sets_and_leaves_a_usable_scorer(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trajkern.cli.digits._TRAIN_PER_DIGIT", 24)
    monkeypatch.setattr("trajkern.cli.digits._TEST_PER_DIGIT", 4)
    monkeypatch.setattr("trajkern.cli.digits._CROPS_PER_PHOTOGRAPH", 4)
    monkeypatch.setattr("trajkern.cli.digits._OOD_VAL_PER_DIGIT", 2)
    without_resnet50 = demo.STUDY.read_text().rpartition("[[model]]")[0]
    (tmp_path / "short.toml").write_text(without_resnet50)
    monkeypatch.setattr(demo, "STUDY", tmp_path / "short.toml")
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--out", "demo"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("AUROC", "FPR95", "back end", *list_detectors()))
    assert rows("demo/failures.csv") == []
    assert "The answer" in Path("demo/report.html").read_text("utf-8")
    auroc = {row["category"]: float(row["auroc"]) for row in rows("demo/results.csv") if row["detector"] == "default"}
    assert auroc["near"] > 75
    assert auroc["far"] > 99
    assert main(["score", "demo/digits.safetensors", "demo/photographs", "--out", "scores.csv"]) == 0
    assert {row["is_ood"] for row in rows("scores.csv")} == {"True"}


@pytest.mark.slow
@needs_data
def test_flowers_pass_at_the_rate_asked_for_and_imagenette_is_flagged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("flowers17", "imagenette"):
        shutil.unpack_archive(DATA / f"{name}.zip")
    assert main(["fit", "flowers17/train", "--model", MODEL, "--out", "scorer"]) == 0
    assert main(["score", "scorer", "flowers17/test", "--out", "flowers.csv"]) == 0
    assert main(["score", "scorer", "imagenette/test", "--out", "imagenette.csv"]) == 0

    flowers, imagenette = rows("flowers.csv"), rows("imagenette.csv")
    # With 82 calibration images and 204 scored, the count is beta-binomial: mean 10, and under 30 in 99.5% of splits.
    assert sum(row["is_ood"] == "True" for row in flowers) < 30
    assert sum(row["label"] == Path(row["path"]).parent.name for row in flowers) > 0.7 * len(flowers)
    assert sum(row["is_ood"] == "True" for row in imagenette) > 0.9 * len(imagenette)
