"""Runs the reference's examples on a tiny model, and follows the manual's links. test_guides.py runs the guides."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from manual import PAGES, ROOT, blocks
from tiny_net import TinyNet, batches, images, outliers

import trajkern
from trajkern.cli import main
from trajkern.detectors.framework import component_base, registry

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    """Runs a page's Python, with the names that it takes for granted, and returns all its names."""

    def run_page(page, count=None, **names):
        train = batches(300)
        names = {"trajkern": trajkern, "model": TinyNet(), "images": outliers(4)} | names
        names = dict.fromkeys(("train", "batches", "train_loader", "train_batches"), train) | names
        names = dict.fromkeys(("val", "val_loader"), batches(150, seed=7)) | names
        exec("".join(blocks(page, "python")[:count]), names)
        return names

    return run_page


def test_every_page_with_python_has_a_test():
    files = ("test_docs.py", "test_guides.py", "integrations/test_examples.py")
    tests = "".join((ROOT / "tests" / file).read_text("utf-8") for file in files)
    names = [path.name for path in PAGES.values() if "```python" in path.read_text("utf-8")]
    assert [name for name in names if f'"{name}"' not in tests] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text("utf-8").partition("## Documentation")[2]
    assert [page for page in PAGES if page not in readme and not page.startswith(("README", "docs/api/"))] == []


def test_docstrings_head_their_examples_as_the_api_reference_needs():
    """Under "Example:", the site would show the code as prose."""
    assert [path for path in (ROOT / "trajkern").rglob("*.py") if "Example:\n" in path.read_text("utf-8")] == []


def test_the_api_reference_has_every_public_name():
    text = "".join(path.read_text("utf-8") for page, path in PAGES.items() if page.startswith("docs/api/"))
    listed = re.findall(r"^::: trajkern\.(?:core\.)?(\w+)$", text, re.M)
    members = [
        name
        for each in ("detectors", "models", "probes", "tuning")
        if each in listed
        for name in getattr(trajkern, each).__all__
    ]
    assert set(trajkern.__all__) - {*listed, *members} == {"NotFittedError"}  # which stands among the errors


@pytest.mark.gpu
def test_capturing_a_call(run):
    scorer = trajkern.Scorer(TinyNet()).fit(batches(100), batches(60, 1)).to("cuda")
    pixels = torch.cat([images(3, seed=2)[0], outliers(3)]).cuda()
    assert torch.equal(run("cuda.md", torch=torch, scorer=scorer, images=pixels)["out"].score, scorer(pixels).score)


def test_promises(run):
    names = run("promises.md", new_batches=[images(60, seed=3)[0], outliers(40)])
    assert names["out"].is_ood.all()
    assert names["flags"][60:].all()
    assert 0.2 < names["share"] < 0.6


def test_updating(run):
    new = {"new_train": batches(150, 2, names=[3, 4, 5]), "new_val": batches(90, 3, names=[3, 4, 5])}
    scorer = run("updating.md", deployed=batches(40, 4), **new)["scorer"]
    assert (scorer.classes.tolist(), scorer.calibration_size) == (list(range(6)), 40)


def test_on_activations(run):
    inside, outside = (trajkern.extract(TinyNet(), data) for data in (batches(60, seed=1), [outliers(30)]))
    names = run("integrations.md", 1, id_acts=inside, ood_acts=outside)
    assert (names["result"].auroc > 0.9, len(names["scores"])) == (True, 3)


def test_vectors(run):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    vectors, new, more = np.random.default_rng(0).normal(size=(3, 200, 4))
    labels = np.arange(200) % 2
    assert run("vectors.md", vectors=vectors, labels=labels, new_vectors=new + 50)["out"].is_ood.all()
    np.save("vectors", vectors)
    np.save("labels", labels)
    np.savez("more", vectors=more, labels=labels + 2)
    pandas.DataFrame({"embedding": list(new)}).to_parquet("new.parquet")
    assert [main(line.split()[1:]) for line in blocks("vectors.md", "sh")[0].splitlines()] == [0] * 4


def test_models(run):
    assert run("models.md")["recorder"].layers == ["blocks.0", "blocks.1", "blocks.2"]


def test_readings(run):
    assert list(run("detectors.md")["acts"].readings) == ["gram-sums(orders=5)"]


def test_analysis(run):
    pytest.importorskip("matplotlib")
    names = run("analysis.md", scorer=trajkern.Scorer(TinyNet()).fit(batches(300)), image=outliers(1)[0])
    assert (names["explanation"].is_ood, Path("continuity.png").is_file()) == (True, True)


def test_probes(run):
    pytest.importorskip("scipy")
    assert torch.equal(run("probes.md", test_batches=batches(30, seed=1))["labels"], images(30)[1])


def test_kernels(run):
    rows = torch.eye(8)
    names = run("kernels.md", chunks=rows.split(3))
    assert names["bank"].kth_distance(rows, 2).tolist() == [2] * 8
    assert names["terms"].shape == (5, 1)


def test_search(run):
    pytest.importorskip("sklearn")
    rows = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    rows[7] += 20
    assert run("search.md", rows=rows)["labels"][7] == -1


def test_adding_a_detector(run, monkeypatch):
    for table in (component_base.KINDS, registry._DETECTORS):  # so that they are gone afterwards
        for name in ("feature-norm", "growing-norm", "root-mahalanobis", "soft-peak"):
            monkeypatch.setitem(table, name, None)
            del table[name]
    run("extending.md")
    rows = trajkern.Activations(torch.tensor([[1.0, -3.0]]))
    assert trajkern.create_detector("soft-peak").fit(rows).score(rows).item() == pytest.approx(
        torch.tensor(1.75).log().item()
    )
    assert trajkern.Scorer(TinyNet(), "root-mahalanobis").fit(batches(300))(10 * outliers(4)).is_ood.all()
    trajkern.Scorer(TinyNet(), "feature-norm", order=1).fit(batches(300)).save("file")
    assert trajkern.Scorer.load("file", TinyNet())(10 * outliers(4)).is_ood.all()
    trajkern.Scorer(TinyNet(), "growing-norm").fit(batches(90), batches(40, 2)).save("file")
    grown = trajkern.Scorer.load("file", TinyNet()).partial_fit([(outliers(30), [0] * 30)], [outliers(20, 1)])
    norms = trajkern.extract(TinyNet(), [images(90)[0], outliers(30)]).features.norm(dim=1)
    assert grown.detector.typical == pytest.approx(float(norms.mean()))


@pytest.fixture
def photos():
    """The folders that the commands name, and their model with random weights, at 32 pixels."""
    torch.manual_seed(0)
    pytest.importorskip("trajkern.study")
    samples = pytest.importorskip("samples")
    for seed, (name, count) in enumerate(
        {"photos/train": 40, "photos/test": 5, "weeds": 4, "trees": 4, "photos/val": 8}.items()
    ):
        samples.write_images(Path(name), count, seed)
    shutil.copytree("photos", "flowers")
    Path("photos/new").mkdir()
    shutil.copy("trees/blue/0.png", "photos/new/odd.jpg")
    resnet18 = samples.timm.create_model("resnet18", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    samples.timm.models._hub.save_for_hf(resnet18, "model", safe_serialization=True)
    (study,) = blocks("study.md", "toml")
    study = study.replace("resnet18.a1_in1k", "./model").replace("resnet50", "test_resnet").replace("20", "1")
    Path("study.toml").write_text(f'detectors = ["msp", "knn"]\npreprocess = {{ resize = 32 }}\n{study}')
    torch.save(samples.timm.create_model("test_resnet").state_dict(), "mine.pth")


@pytest.mark.usefixtures("photos")
def test_the_commands_and_the_study(run):
    """But for the demo, which has its own test, and the measurements on real images."""
    pages = ("command-line.md", "study.md")
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    commands = dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines if line.startswith("trajkern "))
    assert len(commands) >= 10
    for _, *arguments in commands:
        if arguments != ["demo"]:
            assert main([each.replace("resnet18.a1_in1k", "model") for each in arguments]) == 0, arguments
    assert len(run("study.md")["outcome"].results) == 2 * 2 * 2


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file


@pytest.mark.filterwarnings("ignore::trajkern.errors.CalibrationWarning")
def test_image_files(run):
    from PIL import Image

    transforms = pytest.importorskip("torchvision.transforms")
    Path("frames").mkdir()
    for number, counts in enumerate(np.random.default_rng(0).integers(3000, 3200, (121, 8, 8), np.uint16)):
        Image.fromarray(counts).save(f"frames/{number}.png" if number else "new.png")
    names = run("image-files.md", transform=transforms.ToTensor())
    assert names["scorer"].image_scale == names["scale"]
    assert np.ptp(Image.open("as-the-model-sees-it.png")) > 150
