"""Saving and loading."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from editing import rewrite
from safetensors.torch import load_file
from tiny_net import TinyNet, batches, has_mlp, images, outliers

import trajkern
from trajkern import Scorer
from trajkern.errors import FileFormatError, ModelMismatchError
from trajkern.io import storage

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

FIXTURES = Path(__file__).parent / "fixtures"
PIXELS = torch.cat([images(9, seed=1)[0], outliers(3)])
FIELDS = ("logits", "label", "score", "p_value", "is_ood")


def outputs(scorer):
    out = scorer(PIXELS)
    return {field: getattr(out, field).tolist() for field in FIELDS}


def current_fixture():
    return FIXTURES / f"version{storage.FORMAT_VERSION}-{trajkern.create_detector('default').kind}.safetensors"


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TinyNet()).fit(batches(150))


@pytest.fixture
def path(scorer, tmp_path):
    scorer.save(tmp_path / "scorer.safetensors", {"model": "tiny"})
    return tmp_path / "scorer.safetensors"


@pytest.mark.parametrize("name", [*trajkern.list_detectors(), "msp+trajectory"])
def test_everything_is_identical_after_loading(name, tmp_path):
    quick = {"hidden": 8, "epochs": 1} if has_mlp(name) else {}
    scorer = Scorer(TinyNet(), name, 0.2, seed=3, **quick).fit(batches(150, names=[3, 7, 42]))
    scorer.save(tmp_path / "first")
    Scorer.load(str(tmp_path / "first"), TinyNet()).save(tmp_path / "second")
    loaded = Scorer.load(tmp_path / "second", TinyNet())
    assert outputs(loaded) == outputs(scorer)
    assert (loaded.detector.name, loaded.false_alarm_rate, loaded.layers) == (name, 0.2, scorer.layers)
    assert outputs(loaded.fit(batches(150, names=[3, 7, 42]))) == outputs(scorer)


def test_a_new_process_gives_the_same_scores(scorer, path):
    code = (
        "import sys, torch, trajkern, tiny_net; torch.set_num_threads(int(sys.argv[2]));"
        "print(trajkern.Scorer.load(sys.argv[1], tiny_net.TinyNet())(tiny_net.outliers(4)).score.tolist())"
    )
    search_path = os.pathsep.join([str(Path(__file__).parent), str(Path(trajkern.__file__).parents[1])])
    command = [sys.executable, "-c", code, path, str(torch.get_num_threads())]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search_path})
    assert json.loads(printed) == scorer(outliers(4)).score.tolist()


def test_the_current_version_and_default_have_a_fixture():
    if not (path := current_fixture()).is_file():
        # The outputs are the metadata. Earlier fixtures hold the other kinds of component.
        name = "default+mdspp+knn"
        scorer = Scorer(TinyNet(), name, 0.1, fit_head="path", width=6, k=3)
        scorer.fit(batches(120, names=["red", "green", "blue"]))
        scorer.save(path, {"outputs": json.dumps(outputs(scorer))})
        pytest.fail(f"{path} was missing, and is now written: commit it, and never replace an older one")
    assert Scorer.load(path, TinyNet(), verify=True).detector.name.startswith("default+")


def test_a_file_keeps_the_recipe_that_was_the_default_when_it_was_fitted():
    assert Scorer.load(FIXTURES / "version1.safetensors", TinyNet()).detector.name.startswith("gated-surprise+")


@pytest.mark.parametrize("path", sorted(FIXTURES.iterdir()), ids=lambda path: path.stem)
def test_files_of_every_format_version_still_load(path):
    expected, actual = json.loads(storage.read_metadata(path)["outputs"]), outputs(Scorer.load(path, TinyNet()))
    assert (actual["label"], actual["is_ood"]) == (expected["label"], expected["is_ood"])
    for field in ("logits", "score", "p_value"):
        torch.testing.assert_close(actual[field], expected[field], rtol=2e-3, atol=2e-3)


def test_the_file_is_plain_safetensors_without_the_model(path):
    parts = {"detector", "calibration", "head", "explanation", "update"}
    assert {name.partition(".")[0] for name in load_file(path)} == parts
    assert storage.read_metadata(path) == {"model": "tiny"}
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode


def test_other_weights_are_refused(path):
    model = TinyNet()
    model.blocks[1].norm.running_mean[0] += 1e-3
    for other in (model, TinyNet(seed=1), TinyNet(outputs=0)):
        with pytest.raises(ModelMismatchError, match="other weights"):
            Scorer.load(path, other)
    assert Scorer.load(path, model, check_weights=False)(PIXELS).is_ood[-3:].all()


def test_a_newer_format_is_refused(path):
    rewrite(path, lambda header, _: header.update(format_version=str(storage.FORMAT_VERSION + 1)))
    with pytest.raises(FileFormatError, match=r"newer .* upgrade trajkern"):
        Scorer.load(path, TinyNet())


def in_description(old, new):
    return lambda header, _: header.update(scorer=header["scorer"].replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format="pt"), "not a saved trajkern scorer"),
        (lambda header, _: header.update(scorer="{"), "damaged"),
        (lambda _, tensors: tensors.pop("calibration.scores"), "damaged"),
        (
            lambda _, tensors: tensors.update({n: t[1:] for n, t in tensors.items() if n.endswith("op.weights")}),
            "damaged",
        ),
        (in_description('"kind": "raw-feature-bank"', '"kind": "future"'), "'future'.*upgrade"),
        (in_description('"gate"', '"future"'), "future"),
        (in_description('"is_whole"', '"low": NaN, "is_whole"'), "range is from nan"),
        (in_description('"preprocess": null', '"preprocess": [{"class": "print", "settings": {}}]'), "step 'print'"),
    ],
)
def test_a_file_that_makes_no_sense_is_refused_despite_its_checksums(path, change, message):
    rewrite(path, change, reseal=True)
    with pytest.raises(FileFormatError, match=message):
        Scorer.load(path, TinyNet())


def test_a_cut_or_foreign_or_missing_file_is_refused(path):
    whole = path.read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(FileFormatError, match=path.name):
            Scorer.load(path, TinyNet())
    torch.save(TinyNet().state_dict(), path)
    with pytest.raises(FileFormatError, match="not a saved scorer"):
        storage.read_metadata(path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Scorer.load(path.with_name("nowhere"), TinyNet())


def test_a_failed_save_leaves_the_old_file_and_nothing_else(scorer, path, monkeypatch):
    def fill_the_disk(tensors, draft, header):
        draft.write_bytes(b"half a file")
        raise OSError("no space left")

    before = path.read_bytes()
    with pytest.raises(TypeError, match="strings"):
        scorer.save(path, {"size": 224})
    with pytest.raises(FileNotFoundError, match="no folder"):
        scorer.save(path.parent / "missing" / "file")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        scorer.save(path.parent)
    monkeypatch.setattr(storage, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        scorer.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_loaded_scorer_outlives_its_file(scorer, path):
    loaded = Scorer.load(path, TinyNet())
    path.write_bytes(b"")
    assert outputs(loaded) == outputs(scorer)
