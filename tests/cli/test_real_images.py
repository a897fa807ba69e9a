"""The commands with a pretrained model on real images."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from shared_data import DATA, needs_data
from timm.data import create_transform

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


@pytest.fixture
def small_demo(tmp_path, monkeypatch):
    for name, count in {"TRAIN_PER_DIGIT": 16, "TEST_PER_DIGIT": 4, "CROPS_PER_PHOTOGRAPH": 3}.items():
        monkeypatch.setattr(f"trajkern.cli.digits._{name}", count)
    monkeypatch.setattr("trajkern.cli.digits._OOD_VAL_PER_DIGIT", 2)
    monkeypatch.setattr("trajkern.cli.tiles._GOOD_COUNTS", {"train": 8, "val": 45, "new/good": 4})
    monkeypatch.setattr("trajkern.cli.tiles._COUNT_PER_DEFECT", 1)
    monkeypatch.chdir(tmp_path)


def test_the_demo_prints_the_rates_of_its_tables_and_leaves_pages_to_open(small_demo, tmp_path, capsys, monkeypatch):
    loaded = load_model(MODEL)
    small = create_transform(96, interpolation="bicubic")  # a fifth of the work
    for module in ("options", "saved"):
        monkeypatch.setattr(f"trajkern.cli.{module}.load_model", lambda *_, **__: replace(loaded, preprocess=small))
    assert main(["demo"]) == 0
    out, folder = capsys.readouterr().out, tmp_path / "trajkern-demo"

    counts = [tuple(map(int, found)) for found in re.findall(r"^  \w.* (\d+) of (\d+) +\d+%$", out, re.MULTILINE)]
    flagged, totals = zip(*counts, strict=True)
    assert totals == (20, 20, 6, 4, 3)
    for table, sets in {"digits": flagged[:2], "photographs": flagged[2:3], "tiles": flagged[3:]}.items():
        assert sum(row["is_ood"] == "True" for row in rows(folder / f"{table}.csv")) == sum(sets)
    assert flagged[0] < flagged[1]
    assert flagged[2] == 6
    assert flagged[4] >= 2
    for page, words in {"digits.html": "beside the nearest", "tiles.html": "Heat map"}.items():
        assert (folder / page).as_uri() in out
        assert words in (folder / page).read_text("utf-8")
    assert not (folder / "results.csv").exists()
    assert len(list(folder.glob("heat-maps/*/*.png"))) == 7


@pytest.mark.slow
def test_the_demo_compares_every_detector(small_demo, capsys):
    assert main(["demo", "--compare", "--out", "demo"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("AUROC", "FPR95", "back end", *list_detectors()))
    assert rows("demo/failures.csv") == []
    assert "The answer" in Path("demo/report.html").read_text("utf-8")
    auroc = {row["category"]: float(row["auroc"]) for row in rows("demo/results.csv") if row["detector"] == "default"}
    assert auroc["near"] > 75
    assert auroc["far"] > 99


@pytest.mark.parametrize(
    ("arguments", "folder", "compares"),
    [("--out kept", "kept", True), ("--compare", "trajkern-demo", True), ("--out kept --no-compare", "kept", False)],
)
def test_the_comparison_runs_when_asked_and_with_out_as_released(small_demo, monkeypatch, arguments, folder, compares):
    compared = []
    for step in ("_flag_digits", "_find_defects"):
        monkeypatch.setattr(demo, step, lambda *_: {})
    monkeypatch.setattr(demo, "_compare", lambda where, _: compared.append(where) or demo.Status.OK)
    assert main(["demo", *arguments.split()]) == 0
    assert compared == [Path(folder)] * compares


def test_the_comparison_runs_the_demos_study(small_demo, tmp_path, capsys, monkeypatch):
    one_model = demo.STUDY.read_text().rpartition("[[model]]")[0].replace("resize = 64", "resize = 32")
    (tmp_path / "short.toml").write_text(one_model.replace('"all"', '"default", "msp"'))
    monkeypatch.setattr(demo, "STUDY", tmp_path / "short.toml")
    for step in ("_flag_digits", "_find_defects"):
        monkeypatch.setattr(demo, step, lambda *_: {})
    assert main(["demo", "--out", "kept"]) == 0
    assert (tmp_path / "kept/report.html").as_uri() in capsys.readouterr().out
    assert {row["detector"] for row in rows("kept/results.csv")} == {"default", "msp", "grad-uncertainty"}
    assert "The answer" in Path("kept/report.html").read_text("utf-8")
    assert Path("kept/trajkern-demo.toml").is_file()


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
