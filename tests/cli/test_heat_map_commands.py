"""From a folder of good images to overlays, and a study of the same folders."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trajkern import Scorer, study
from trajkern.cli import main
from trajkern.data import uncropped
from trajkern.data.whole_images import keeps_whole_image
from trajkern.errors import StudyError
from trajkern.io.storage import read_metadata
from trajkern.models import load_model

WIDTH, HEIGHT = 120, 60
CORNER = (slice(0, 16), slice(100, 120))  # which a centre crop would lose


@pytest.fixture(scope="module")
def product(prepared, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("product"), np.random.default_rng(0)
    for place, count in {"train/good": 40, "test/good": 4, "test/stain": 3}.items():
        (folder / place).mkdir(parents=True)
        for number in range(count):
            pixels, mask = random.integers(100, 140, (HEIGHT, WIDTH, 3), np.uint8), np.zeros((HEIGHT, WIDTH), np.uint8)
            if "stain" in place:
                pixels[CORNER], mask[CORNER] = (0, 255, 0), 255
                (folder / "ground_truth/stain").mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask).save(folder / f"ground_truth/stain/{number}_mask.png")
            Image.fromarray(pixels).save(folder / place / f"{number}.png")
    line = f"fit {folder}/train --model {prepared}/model --detector patches --image-size 64 128 --out {folder}/scorer"
    assert main(line.split()) == 0
    return folder


def test_two_commands_give_overlays_that_reach_the_edges(run, product):
    line = f"score {product}/scorer {product}/test --out scores.csv --heat-maps maps --report page.html"
    assert run(line)[0] == run(line)[0] == 0
    assert len(list(Path("maps").rglob("*.png"))) == 7
    rows = csv.DictReader(Path("scores.csv").read_text().splitlines())
    assert [row["is_ood"] for row in rows if "stain" in row["path"]] == 3 * ["True"]
    drawn, original = (np.asarray(Image.open(top / "stain/0.png"), int) for top in (Path("maps"), product / "test"))
    redder = (drawn - original)[..., 0]
    assert redder[CORNER].mean() > 60 > redder[40:, :40].mean()
    assert Path("page.html").read_text().count("data:image/jpeg") == 14


def test_a_fit_on_a_products_defects_too_is_warned_of(run, product, prepared):
    def errors(data):  # each stops soon, for want of images
        return run(f"fit {data} --model {prepared}/model --detector patches --image-size 32 32 --out scorer")[2]

    assert "3 lie outside its folders of good ones" in errors(product / "test")
    assert "lie outside" not in errors(product / "test/good")
    np.save("rows.npy", np.eye(3))
    assert "rows.npy holds vectors" in run("fit rows.npy --detector patches --out scorer")[2]


def test_explain_draws_the_map(run, product):
    status, out, _ = run(f"explain {product}/scorer {product}/test/stain/0.png --out why.png")
    assert (status, "times the threshold" in out, Path("why.png").is_file()) == (0, True, True)


def test_overlays_never_replace_images(run, product):
    before = (product / "train/good/0.png").read_bytes()
    for scorer, folder, message in [
        (product / "scorer", product / "train", "is no overlay"),
        (product / "scorer", product / "test/maps", "must be outside"),
        ("scorer", "maps", "--detector patches"),
    ]:
        status, _, error = run(f"score {scorer} {product}/test --out scores.csv --heat-maps {folder}")
        assert status != 0
        assert message in error
    assert (product / "train/good/0.png").read_bytes() == before


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
def test_a_saved_crop_is_refused_for_overlays(run, product):
    loaded = load_model("model")
    assert not keeps_whole_image(loaded.preprocess)
    assert keeps_whole_image(uncropped(loaded.preprocess))
    images = [Image.open(path) for path in (product / "train/good").iterdir()]
    scorer = Scorer(loaded.model, "patches").fit([loaded.preprocess(image)[None] for image in images])
    scorer.save("cropping", read_metadata("scorer"), preprocess=loaded.preprocess)
    assert "crops or pads" in run(f"score cropping {product}/test --out scores.csv --heat-maps maps")[2]


def test_a_study_reads_mvtec_ads_layout(prepared, product, tmp_path):
    spec = {"mvtec": product, "model": f"{prepared}/model", "detectors": ["patches", {"name": "knn", "k": 1}]}
    assert "patches" in str(study.dry_run(spec, tmp_path))
    patches, knn = study.run(spec | {"bootstrap": 0}, tmp_path, progress=False).results.itertuples()
    assert (patches.dataset, patches.auroc) == ("stain", 100)
    assert min(patches.pixel_auroc, patches.aupro) > 80
    assert np.isnan(knn.aupro)
    assert study.read_results(tmp_path / "results.csv")["aupro"][0] == patches.aupro
    wrong = {"name": "more", "category": "far", "path": product / "train", "masks": product / "ground_truth"}
    with pytest.raises(StudyError, match="has no mask"):
        study.dry_run(spec | {"ood": wrong}, tmp_path)
