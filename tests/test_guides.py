"""Follows the README, the tutorial and each guide as a reader would, and checks the result that each promises.

The pages' pretrained models are downloaded. Where a page runs one at 224 pixels, a ResNet-18 at fewer takes its place.
"""

import csv
import json
from pathlib import Path

import pytest
import torch
from manual import blocks, follow, read

pytest.importorskip("sklearn")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):  # the pages seed the global generator
        yield


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """Returns a page with a folder of the pretrained ResNet-18, at 32 pixels, as its model."""
    timm = pytest.importorskip("timm")
    folder = tmp_path_factory.mktemp("model")
    overlay = {"input_size": (3, 32, 32), "crop_pct": 1.0}
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    name = folder.as_posix()
    return lambda page: read(page).replace("resnet18.a1_in1k", name).replace("facebook/dinov2-small", name)


@pytest.fixture
def digits():
    exec(blocks("tutorial.md", "python")[0], {})


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def flagged(path):
    return [row["is_ood"] == "True" for row in table(path)]


def test_readme(capsys):
    pytest.importorskip("timm")
    exec(*blocks("README.md", "python"), {})
    known, unknown = (int(word.strip("tensor()")) for word in capsys.readouterr().out.split())
    assert known <= 10
    assert unknown >= 70


def test_tutorial(quick):
    pytest.importorskip("matplotlib")
    follow(quick("tutorial.md"))
    known, unknown, taught = (sum(flagged(f"{name}.csv")) for name in ("test", "unknown", "known-now"))
    assert max(known, taught) <= 12
    assert unknown >= 25
    assert Path("unknown.html").is_file()
    assert Path("why.png").is_file()


def test_guard_a_classifier():
    names = follow(read("guard-a-classifier.md"))
    assert names["out"].is_ood.float().mean() < 0.1
    assert (names["out"].label == names["test_labels"]).float().mean() > 0.95
    assert names["scorer"](names["unknown"]).is_ood.float().mean() > 0.8
    assert names["scorer"].cautions == ()


def test_text_and_embeddings():
    pytest.importorskip("transformers")
    names = follow(read("text-and-embeddings.md"))
    assert names["out"].is_ood.tolist() == flagged("scores.csv") == [False, False, True, True]
    assert names["out"].label[:2].tolist() == ["card", "balance"]


def test_watch_a_stream():
    names = follow(read("watch-a-stream.md"))
    assert 400 < names["status"].alarm_at < 480
    assert names["status"].since == pytest.approx(400, abs=25)
    assert not names["monitor"].status.alarm
    assert len(json.loads(names["body"])) == 10


@pytest.mark.usefixtures("digits")
def test_audit_a_data_set(quick):
    names = follow(quick("audit-a-data-set.md"))
    rows = {Path(row["path"]).stem: row for row in table("audit/audit.csv")}
    assert rows["flower"]["is_outlier"] == "True"
    assert Path(rows["copy"]["duplicate_of"]) == Path("messy/1/0.png")
    assert (rows["zero"]["is_mislabelled"], rows["zero"]["suggested_label"]) == ("True", "0")
    assert Path(rows["leaked"]["duplicate_in_other"]) == Path("digits/test/3/80.png")
    assert 380 < names["keep"].sum() <= 401
    assert Path("messy/4/zero.png") in names["doubtful"]


def test_find_defects(quick):
    names = follow(quick("find-defects.md").replace("--detector patches", "--detector patches --image-size 128 128"))
    assert flagged("scores.csv") == [True, False]
    assert names["mask"][72 * 128 // 224, 95 * 128 // 224]  # on the scratch
    assert not names["mask"][-32:].any()
    assert Path("maps/scratched.png").is_file()


@pytest.mark.usefixtures("digits")
def test_benchmark_a_detector(quick, monkeypatch):
    pytest.importorskip("trajkern.study")
    from trajkern.detectors.framework import component_base, registry

    for known in (component_base.KINDS, registry._DETECTORS):  # so that it is gone afterwards
        monkeypatch.setitem(known, "centre-distance", None)
        del known["centre-distance"]
    follow(quick("benchmark-a-detector.md").replace("resize = 64", "resize = 32"))
    near = {row["detector"]: float(row["auroc"]) for row in table("results/results.csv") if row["category"] == "near"}
    assert set(near) == {"centre-distance", "default", "msp", "knn", "mdspp"}
    assert near["default"] > near["centre-distance"]


def test_use_the_kernels(capsys):
    names = follow(read("use-the-kernels.md"))
    assert [capsys.readouterr().out] == blocks("use-the-kernels.md", "text")
    assert (names["added"].tolist(), len(names["bank"])) == (list(range(20_000, 20_010)), 20_008)
