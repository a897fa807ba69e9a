"""Running, caching, resuming and spreading a study."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_net
import tiny_study
import torch
from PIL import Image
from tiny_study import FILE, IMAGES, KILL_AT, SEEN, write

import trajkern
from trajkern import study
from trajkern.cli import main
from trajkern.detectors import Detector
from trajkern.detectors.framework import registry
from trajkern.study.running import stages

DETECTORS = '"msp", "ebo", "knn", "mds"'
WITH_GRADIENTS = (DETECTORS, DETECTORS + ', "odin", "gram"')


def images_in(log):
    """Leaves out the small probes."""
    return sum(size for line in log.read_text().splitlines() if (size := int(line.split()[0])) > 3)


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """Gives the number of images that the models took since it was last called."""
    monkeypatch.setenv(SEEN, str(log := tmp_path / "seen"))

    def count():
        images = images_in(log)
        log.unlink()
        return images

    return count


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of an undisturbed run."""
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SEEN, str(folder / "seen"))
        assert main(["study", str(write(folder, WITH_GRADIENTS)), "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("trajkern.study.running.main.write_report", lambda *_: None)  # it takes most of the time
    return lambda *changes: study.run(write(tmp_path, *changes), tmp_path / "out", progress=False)


def in_a_new_process(folder, *launcher, **variables):
    paths = [Path(tiny_net.__file__).parent, Path(trajkern.__file__).parents[1]]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, *launcher, "-m", "trajkern", "study", "study.toml", "--out", "."]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_the_results_are_what_the_library_gives_by_hand(tmp_path, run):
    changes = ("[id]", '[id]\nval = "val.npz"'), ('"knn"', '{ name = "knn", grid = { k = [1, 20, 90] } }')
    np.savez(tmp_path / "val.npz", **tiny_study.coloured(100 + 60 * np.eye(3), 45, 9))
    results = run(*changes, ('category = "a",', "fit_head = false,")).results.set_index(
        ["model", "detector", "dataset"]
    )

    def activations(name):
        with np.load(tmp_path / f"{name}.npz") as data:
            pixels = (torch.from_numpy(data["images"]).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
            return trajkern.extract(tiny_study.build(), [(pixels, data["labels"])])

    train, val, ood_val, test, grey = map(activations, ("train", "val", "ood_val", "test", "grey"))
    knn = trajkern.tune("knn", train, val, ood_val, grid={"k": [1, 20, 90]}).best
    row, expected = results.loc["first", "knn", "grey"], trajkern.metrics.evaluate(knn.score(test), knn.score(grey))
    assert json.loads(row["settings"]) == {"k": knn.k}
    assert row[list(vars(expected))].tolist() == pytest.approx([100 * value for value in vars(expected).values()])
    assert row["auroc_low"] < row["auroc"] < row["auroc_high"]

    correct = test.logits.argmax(1) == test.labels
    assert row["accuracy"] == pytest.approx(100 * correct.double().mean())
    wrong = trajkern.metrics.evaluate(knn.score(test[~correct]), knn.score(grey))
    assert row["auroc_incorrect_ood"] == pytest.approx(100 * wrong.auroc)


def test_every_detector_runs(run):
    outcome = run((f"detectors = [{DETECTORS}, ", "# "), ("bootstrap = 20", "bootstrap = 0"))
    assert outcome.failures == []
    assert len(outcome.results) == 2 * len(trajkern.list_detectors()) * 3
    conditional = set(trajkern.list_detectors(conditional=True)) - set(trajkern.list_detectors())
    assert {each["detector"] for each in outcome.record["left_out"]} == conditional


def test_each_image_is_run_once_and_again_only_for_something_new(run, seen, tmp_path):
    first = run().results
    assert seen() == 2 * IMAGES
    assert "extract 0 of 470 images, run 0 of 5" in str(study.dry_run(tmp_path / "study.toml", tmp_path / "out"))
    more = run((DETECTORS, DETECTORS + ', "vim", "xmds", "trajectory"')).results
    assert seen() == 0
    pd.testing.assert_frame_equal(more[more["detector"].isin(first["detector"])].reset_index(drop=True), first)
    run((DETECTORS, '"gram", "ats"'))
    assert seen() == 2 * IMAGES


@pytest.mark.parametrize(
    ("change", "images"),
    [
        (("seed = 1", "seed = 2"), IMAGES),
        (("resize = 8", "resize = 9"), 2 * IMAGES),
        (('category = "a",', 'layers = ["blocks.0", "blocks.2"],'), IMAGES),
        (("bootstrap = 20", 'precision = "bfloat16"'), 2 * IMAGES),
        (('path = "grey.npz"', 'path = "grey.npz", limit = 10'), 2 * 10),
    ],
)
def test_a_changed_input_is_extracted_again(run, seen, change, images):
    quick = (f"detectors = [{DETECTORS}, ", 'detectors = ["mds"] # ')
    run(quick)
    seen()
    run(quick, change)
    assert seen() == images


def test_an_edited_file_is_noticed_and_an_unreadable_one_left_out(run, tmp_path, monkeypatch):
    monkeypatch.setattr("trajkern.study.config.digests._SETTLED_NANOSECONDS", 0)
    (tmp_path / "files").mkdir()
    for number in range(4):
        Image.new("RGB", (8, 8), (250, 250, number)).save(tmp_path / f"files/{number}.bmp")
    (tmp_path / "files/broken.png").write_bytes(b"no")
    before = run(('"yellow.npz"', '"files"'))
    assert before.record["unreadable"] == [str(tmp_path / "files/broken.png")]

    times = (edited := tmp_path / "files/0.bmp").stat()
    Image.new("RGB", (8, 8), (160, 100, 100)).save(edited)  # of the same size, and ID
    os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
    old, new = (
        o.results.query("dataset == 'yellow' and detector == 'mds'") for o in (before, run(('"yellow.npz"', '"files"')))
    )
    assert (new["auroc"] < old["auroc"]).all()
    assert (new["ood_split"] != old["ood_split"]).all()


def test_a_failure_is_recorded_and_the_rest_go_on(run, monkeypatch, tmp_path):
    class Brittle(Detector):
        needs = ("features",)

        def evaluate(self, batch):
            raise KeyError("broken")

    monkeypatch.setitem(registry._DETECTORS, "brittle", Brittle)
    outcome = run((DETECTORS, DETECTORS + ', "brittle", "odin"'), ('category = "b",', "fit_head = false,"))
    reasons = {(each["model"], each["detector"]): each["reason"] for each in outcome.failures}
    headless = {("second", name) for name in ("msp", "ebo", "odin")}
    assert reasons.keys() == {("first", "brittle"), ("second", "brittle"), *headless}
    assert reasons["first", "brittle"] == "KeyError('broken')"
    assert all("logits" in reasons[key] for key in headless)
    assert len(outcome.results) == 3 * (2 * 7 - 5)
    assert len(pd.read_csv(tmp_path / "out/failures.csv")) == 5


# The first model's forward passes include batch 12, and those with gradients batch 25.
@pytest.mark.parametrize("kills", [[25], pytest.param([12, 25], marks=pytest.mark.slow)])
def test_after_kills_it_resumes_to_the_same_results(whole, tmp_path, seen, kills):
    write(tmp_path, WITH_GRADIENTS)
    for batch in kills:
        assert in_a_new_process(tmp_path, **{KILL_AT: str(batch)}).returncode == -9
    assert not (tmp_path / "results.csv").exists()
    seen()
    assert "first: extract 0 of" in str(study.dry_run(tmp_path / "study.toml", tmp_path))
    study.run(tmp_path / "study.toml", tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()


def test_two_processes_share_the_work_and_give_the_same_results(whole, tmp_path, seen):
    write(tmp_path, WITH_GRADIENTS)
    local = ("--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    finished = in_a_new_process(tmp_path, "-m", "torch.distributed.run", *local, "--local-addr=127.0.0.1")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Wrote results.csv") == 1
    assert seen() == images_in(whole / "seen")
    assert (tmp_path / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()


def test_the_record_and_the_rebuilt_report(whole, tmp_path):
    record = json.loads((whole / "study.json").read_text(), parse_constant=pytest.fail)
    assert torch.__version__.startswith(record["versions"]["torch"])
    assert [split["images"] for split in record["splits"]] == [255, 45, 30, 60, 30, 30, 20]
    assert len({split["hash"] for split in record["splits"]}) == 7
    assert main(["report", str(whole / "results.csv"), "--out", str(tmp_path / "report.html")]) == 0
    assert (tmp_path / "report.html").read_text("utf-8") == (whole / "report.html").read_text("utf-8")


def test_models_that_differ_only_in_code_do_not_share_the_cache(tmp_path, monkeypatch):
    def factory(scale):
        def build():
            model = tiny_study.build()
            model.stem.register_forward_hook(lambda _, __, output: scale * output)
            return model

        return build

    write(tmp_path)
    monkeypatch.chdir(tmp_path)
    models = [{"name": str(number), "factory": factory(scale)} for number, scale in enumerate((1, 1.01, 1))]
    given = {"id": {"train": "train.npz", "test": "test.npz"}, "preprocess": {"resize": 8}, "model": models}
    first, other, same = study.dry_run(given | {"ood": {"name": "g", "category": "far", "path": "grey.npz"}}).models
    assert first.key == same.key != other.key


def test_weights_that_change_during_the_run_fail_that_model(run, monkeypatch, tmp_path):
    torch.save(tiny_study.build().state_dict(), tmp_path / "w.pt")
    start = stages.Stages.run
    swap = lambda self: torch.save(tiny_study.build(7).state_dict(), tmp_path / "w.pt") or start(self)  # noqa: E731
    monkeypatch.setattr(stages.Stages, "run", swap)
    outcome = run(('category = "a",', 'weights = "w.pt",'))
    assert {(each["model"], each["reason"]) for each in outcome.failures} == {
        ("first", "its weights have changed since the study began")
    }
    assert set(outcome.results["model"]) == {"second"}


@pytest.mark.parametrize("change", [Path.unlink, lambda path: Image.new("RGB", (8, 8)).save(path)])
def test_an_image_that_goes_or_changes_during_the_run_is_not_cached(run, monkeypatch, tmp_path, change):
    (tmp_path / "files").mkdir()
    Image.new("RGB", (8, 8), "yellow").save(path := tmp_path / "files/0.png")
    start = stages.Stages.run
    monkeypatch.setattr(stages.Stages, "run", lambda self: change(path) or start(self))
    with pytest.raises(OSError, match=r"0\.png"):
        run(('"yellow.npz"', '"files"'))


def test_a_reading_that_fails_takes_only_its_own_detector(run, monkeypatch):
    monkeypatch.setattr("trajkern.models.readings.GramSums.reduce", lambda *_: 1 / 0)
    outcome = run((DETECTORS, '"msp", "gram", "ats", "adascale", { name = "odin", std = [1.0, 1.0], label = "odin" }'))
    assert sorted(each["detector"] for each in outcome.failures) == ["gram", "gram", "odin", "odin"]
    assert set(outcome.results["detector"]) == {"msp", "ats", "adascale", "default"}


def test_a_finished_model_needs_no_activations_and_keeps_its_provenance(run, seen, tmp_path):
    first = run()
    shutil.rmtree(tmp_path / "out/cache/activations")
    seen()
    again = study.run(tmp_path / "study.toml", tmp_path / "out", batch_size=7)
    assert seen() == 0
    assert again.results.equals(first.results)
    assert [each["batch_size"] for each in again.record["models"]["first"]["made_with"]] == [32]


def test_labels_that_are_not_the_heads_classes_give_no_accuracy(tmp_path):
    path = write(
        tmp_path, ('category = "a"', 'category = "a", fit_head = false'), (FILE.splitlines()[1], "detectors = 'msp'")
    )
    for name in ("train.npz", "test.npz"):
        arrays = dict(np.load(tmp_path / name))
        np.savez(tmp_path / name, images=arrays["images"], labels=arrays["labels"] + 10)
    accuracy = study.run(path, tmp_path / "out", progress=False).results.groupby("model")["accuracy"].first()
    assert (np.isnan(accuracy["first"]), accuracy["second"] > 50) == (True, True)
