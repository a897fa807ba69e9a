"""A thermal camera's files, whose counts lie within one 8-bit level, go through every command by one scale."""

import base64
import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from editing import contents, rewrite
from PIL import Image

from trajkern import Scorer
from trajkern.cli import main
from trajkern.data import ImageBatches, ImageScale, choose_scale, find_images, read_image
from trajkern.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")
BASE = 117 * 256


def write(folder, count, seed, stripes=0, **classes):
    random = np.random.default_rng(seed)
    for name, level in classes.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            counts = BASE + random.normal(level + random.normal(0, 2), 8, (32, 32)) + stripes * (np.arange(32) // 4 % 2)
            Image.fromarray(counts.astype(np.uint16)).save(folder / name / f"{number}.{('png', 'tif')[number % 2]}")


@pytest.fixture(scope="module")
def camera(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("camera")
    for seed, (name, count) in enumerate({"train": 30, "more": 15, "test": 5}.items()):
        write(folder / name, count, seed, cool=60, warm=190)
    write(folder / "faults", 5, 9, stripes=130, striped=60)
    assert (
        main(f"fit {folder}/train --model {prepared}/model --detector knn --set k=1 --out {folder}/scorer".split()) == 0
    )
    return folder


def scores(run, scorer, data, flags=""):
    status, _, err = run(f"score {scorer} {data} --out scores.csv {flags}")
    assert status == 0, err
    return torch.tensor([float(row["score"]) for row in csv.DictReader(Path("scores.csv").read_text().splitlines())])


def thumbnail_levels(page):
    found = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", Path(page).read_text("utf-8"))
    return [np.mean(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def test_the_scale_is_said_kept_and_used_by_every_later_command(run, camera):
    status, out, err = run(
        f"fit {camera}/train --model model --detector knn --set k=1 --out new --image-scale 29900 30300"
    )
    assert (status, "Image scale: uint16 levels from 29900 (black) to 30300 (white)" in out) == (0, True), err
    loaded, before = load_model("model"), scores(run, "new", camera / "test")
    assert scores(run, "new", camera / "faults").max() < before.min()
    assert run(f"calibrate new {camera}/more")[::2] == (0, "")
    torch.testing.assert_close(scores(run, "new", camera / "test"), before)
    assert run(f"update new {camera}/more")[0] == 0

    scorer = Scorer.load("new", loaded.model)
    inputs = torch.stack([scorer.preprocess(read_image(path)) for path in find_images(camera / "test").paths])
    assert scorer.image_scale == ImageScale(29900, 30300)
    torch.testing.assert_close(scorer(inputs).score, scores(run, "new", camera / "test"))
    # An earlier release refuses a kind that it does not know, where it would ignore the key.
    assert json.loads(contents("new")[0]["scorer"])["detector"]["parts"][-1]["kind"] == "image-scale"


@pytest.mark.slow
def test_people_see_what_the_model_sees(run, camera):
    assert run(f"score {camera}/scorer {camera}/test --out scores.csv --report page.html")[::2] == (0, "")
    status, out, _ = run(f"audit {camera}/train --model model --out audit --neighbours 8")
    assert (status, "Image scale: uint16" in out) == (0, True)
    for page in ("page.html", "audit/report.html"):
        assert all(abs(level - 128) > 50 for level in thumbnail_levels(page) or [128])
    assert run(f"explain {camera}/scorer {camera}/test/warm/0.png --out why.png")[::2] == (0, "")

    assert run(f"fit {camera}/train --model model --detector patches --out patches")[0] == 0
    scores(run, "patches", camera / "test", "--heat-maps maps")
    cool, warm = (np.mean(Image.open(f"maps/{name}/0.png")) for name in ("cool", "warm"))
    assert warm - cool > 60


def test_probes_and_the_study_tell_the_classes_apart(run, camera):
    arguments = {"layers": (2, 1, 1, 1), "zero_init_last": False}  # an update needs two blocks of one width
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **arguments)
    timm.models._hub.save_for_hf(model, "deep", model_args=arguments, safe_serialization=True)
    status, out, err = run(f"probe {camera}/train --model deep --seeds 0 --table table.csv")
    assert (status, "Image scale: uint16" in out) == (0, True), err
    assert min(float(row["accuracy"]) for row in csv.DictReader(Path("table.csv").read_text().splitlines())) > 90

    text = f"""
    detectors = [{{ name = "knn", k = 1 }}]
    bootstrap = 0
    model = [{{ source = "model", preprocess = {{ resize = 32 }} }}]
    ood = [{{ name = "faults", category = "near", path = '{camera}/faults' }}]
    id = {{ train = '{camera}/train', test = '{camera}/test' }}
    """
    for setting, auroc in {"": 100, "image_scale = [0, 1000]": 50}.items():  # the cache must not serve the second
        Path("study.toml").write_text(setting + text, "utf-8")
        status, out, err = run("study study.toml --out results")
        assert (status, "uint16 levels from" in out + err) == (0, True), err
        (row,) = csv.DictReader(Path("results/results.csv").read_text().splitlines())
        assert float(row["auroc"]) == auroc
    assert json.loads(Path("results/study.json").read_text())["image_scale"]["white"] == 1000


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
def test_a_fit_in_python_keeps_the_scale_of_its_batches(run, camera):
    loaded, paths = load_model("model"), find_images(camera / "train").paths
    scale = choose_scale(paths)
    scorer = Scorer(loaded.model, "knn").fit(ImageBatches(paths, scale.applied_to(loaded.preprocess)))
    scorer.save("new", preprocess=loaded.preprocess)
    assert Scorer.load("new", loaded.model).image_scale == scale
    other = ImageScale(0, 9).applied_to(loaded.preprocess)
    for call in (scorer.calibrate, scorer.partial_fit, lambda _: scorer.save("new", preprocess=other)):
        with pytest.raises(ValueError, match="one scale must serve for all"):
            call(ImageBatches(paths, other))


def test_a_file_from_before_scales_keeps_its_scores_also_when_saved_again(run):
    def as_released(header, _):
        header["scorer"] = json.dumps({k: v for k, v in json.loads(header["scorer"]).items() if k != "image_scale"})

    counts = np.random.default_rng(0).integers(9000, size=(40, 40), dtype=np.uint16)
    Image.fromarray(counts).save("deep.png")
    Image.fromarray((counts >> 8).astype(np.uint8)).save("high-byte.png")
    expected = scores(run, "scorer", "high-byte.png")
    assert scores(run, "scorer", "deep.png") != expected
    rewrite("scorer", as_released, reseal=True)
    assert run("calibrate scorer test")[0] == 0
    assert scores(run, "scorer", "deep.png") == expected
    assert "fit again to keep the detail" in run("score scorer deep.png --out scores.csv")[2]
