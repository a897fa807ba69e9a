"""A study of a user's own detector, over several seeds: its cache, its costs and its scores."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny_study
import torch
from PIL import Image
from test_running import in_a_new_process, seen  # noqa: F401
from tiny_study import FILE, IMAGES, write

import trajkern
from trajkern import study
from trajkern.cli import main
from trajkern.errors import StudyError
from trajkern.study.config.sizes import _VALUES, Shape, estimated_bytes
from trajkern.study.running import evaluation
from trajkern.study.running.costs import saved_bytes
from trajkern.study.running.model_runner import ModelRunner

MINE = """
from trajkern.detectors import Detector, register, uses
from trajkern.detectors.statistics import Gaussians

@register("mine")
class Mine(Detector):
    grid = {"power": (0.5, 1)}
    power: float = 1
    gaussians: Gaussians = uses(lambda self: Gaussians(unit=False))

    def evaluate(self, batch):
        return -batch[self.gaussians].distance ** self.power

class Broken(Detector):
    needs = ("features",)

    def evaluate(self, batch):
        raise ValueError("it is broken")

class Erases(Detector):
    needs = ("features",)

    def evaluate(self, batch):
        batch.features.numpy()[:] = 1
        return batch.features[:, 0]

def fused():
    import trajkern
    return trajkern.create_detector("mine+knn", k=3)

def wrong():
    return 3
"""
ONE_MODEL = ('  { name = "second"', '  # { name = "second"')
QUICK = ("bootstrap = 20", "bootstrap = 0")


def detectors(text):
    return FILE.splitlines()[1], f"detectors = [{text}]"


def written(folder, *changes):
    folder.mkdir(exist_ok=True)
    if not (folder / "mine.py").exists():
        (folder / "mine.py").write_text(MINE)
    return write(folder, ONE_MODEL, *changes)


@pytest.fixture(autouse=True)
def without_a_report(monkeypatch):
    monkeypatch.setattr("trajkern.study.running.main.write_report", lambda *_: None)


@pytest.fixture
def run(tmp_path):
    return lambda *changes: study.run(written(tmp_path, QUICK, *changes), tmp_path / "out", progress=False)


def test_an_edit_to_a_detector_gives_its_new_result_with_a_word(run, tmp_path, seen, caplog):  # noqa: F811
    listed = detectors('"mine.py:Mine", "mds"')
    first = run(listed)
    seen()
    assert run(listed).record["costs"] == first.record["costs"]  # no time would be measured the same twice
    assert "has changed" not in caplog.text

    (tmp_path / "mine.py").write_text(MINE.replace("return -batch", "return +batch"))
    second = run(listed)
    old, new = (each.results.query("detector == 'mine'")["auroc"].to_numpy() for each in (first, second))
    assert (old.max() > 80, new.tolist()) == (True, pytest.approx(100 - old))
    assert "the code behind mine on first has changed" in caplog.text
    assert (seen(), second.record["costs"][1]) == (0, first.record["costs"][1])


def test_a_detector_that_overwrites_its_rows_changes_no_other_result(run, tmp_path):
    beside = run(detectors('"mine.py:Erases", "knn"')).results.query("detector == 'knn'")
    shutil.rmtree(tmp_path / "out/cache/results")
    assert beside["auroc"].tolist() == run(detectors('"knn"')).results["auroc"].tolist()


def test_a_released_cache_is_rebuilt_with_a_word(run, tmp_path, caplog):
    (results := tmp_path / "out/cache/results").mkdir(parents=True)
    (results / "bfb6886d936e55c6.json").write_text("{}")
    assert len(run(detectors('"msp"')).results) == 3
    assert "is from an earlier release" in caplog.text


def test_the_ways_to_name_a_detector(tmp_path):
    listed = '"mine.py:mine", { name = "mine.py:Mine", power = 2 }, { factory = "mine.py:fused", name = "both" }'
    plan = study.dry_run(written(tmp_path, detectors(listed)), tmp_path)
    assert [each.label for each in plan.detectors] == ["mine", "mine power=2", "both"]
    assert [len(each.candidates(None)) for each in plan.detectors] == [2, 1, 2]
    assert plan.detectors[2].template.setting("k") == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (detectors('"mine.py:Mien"'), "did you mean 'Mine'|did you mean 'mine'"),
        (detectors('"mien.py:Mine"'), r"mien\.py: No such file"),
        (detectors('"mine.py"'), 'class too, as in "mine.py:'),
        (('"grey", category = "near",', '"grey",'), "ood 1: the key 'category' is missing: give \"near"),
        (detectors('"mine.py:wrong"'), "must be a subclass of Detector"),
        (detectors('{ name = "mine.py:Mine", pwer = 2 }'), "mine has no setting 'pwer'"),
        (detectors('{ name = "all", k = 2 }'), "is a group"),
        (detectors('{ label = "x" }'), "give a detector's name, or a factory"),
        (("bootstrap = 20", "seeds = [1, 1]"), "listed twice"),
        (("bootstrap = 20", "seeds = [1, 2]\nseed = 1"), "seed or seeds"),
        (("bootstrap = 20", 'mvtec = "bottle"'), r"mvtec\.com(?s:.*)ground_truth/DEFECT/000_mask\.png"),
        (
            ("bootstrap = 20", 'openood = { benchmark = "cifar10", root = "data" }'),
            r"download\.py .* cifar-10 (?s:.*)benchmark_imglist/cifar10/test_svhn\.txt, for images_classic/",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, change, message):
    with pytest.raises(StudyError, match=message):
        study.dry_run(written(tmp_path, change), tmp_path)


def test_failures_come_last(tmp_path, capsys, caplog):
    path = written(tmp_path, QUICK, detectors('"mine.py:Broken", "msp"'))
    assert main(["study", str(path), "--out", str(tmp_path)]) == 0
    error = capsys.readouterr().err
    failure = "Broken failed on first: it is broken (mine.py, line 18)"
    assert (error.splitlines()[-1], error.count("is broken")) == (f"trajkern: {failure}", 1)
    with caplog.at_level(logging.WARNING):
        study.run(path, tmp_path, progress=False)
    assert caplog.messages[-1] == failure


def test_a_run_ends_with_the_warnings_and_names_a_score_of_the_wrong_sign(run, tmp_path, caplog):
    warns = "trajkern.core.checks.warn_unsuitable('take care')\n        return +batch"
    (tmp_path / "mine.py").write_text("import trajkern" + MINE.replace("return -batch", warns))
    outcome = run(detectors('"mine.py:Mine", "mds"'))
    assert "warning: take care" in caplog.messages
    text = " ".join(study.summarise(outcome.results, tmp_path / "out").split())
    assert "Worse than guessing, with OOD images scored higher than ID ones: mine. A detector of your own" in text
    built_in = outcome.results[["model", "detector", "dataset", "category", "auroc"]].replace({"mine": "nac"})
    assert "ID ones: nac.\n" in study.summarise(built_in)


def test_a_syntax_error_names_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("\nx = (")
    with pytest.raises(StudyError, match=r"never closed \(mine\.py, line 2\)"):
        study.dry_run(written(tmp_path, detectors('"mine.py:Mine"')), tmp_path)


def test_each_seed_gives_what_it_gives_alone_and_they_share_the_passes(tmp_path, run, seen):  # noqa: F811
    listed = detectors('"mds", "ats"')
    together = run(listed, ("bootstrap = 0", "bootstrap = 0\nseeds = [4, 5]")).results
    assert seen() == IMAGES + 20  # only the synthetic images are drawn again
    alone = written(tmp_path / "alone", listed, ("bootstrap = 20", "bootstrap = 0\nseed = 5"))
    expected = study.run(alone, tmp_path / "alone", progress=False).results
    pd.testing.assert_frame_equal(together.query("seed == 5").reset_index(drop=True), expected, check_exact=True)
    assert together.query("detector == 'mds' and dataset == 'grey'")["auroc"].nunique() == 2
    assert len(study.read_results(tmp_path / "out/results.csv")) == 2 * 2 * 3


def test_held_out_rows_keep_their_own_readings_around_an_unreadable_image(tmp_path, monkeypatch):
    monkeypatch.setattr("trajkern.study.running.cache.SHARD_IMAGES", 4)
    for number, pixels in enumerate(tiny_study.coloured(100 + 60 * np.eye(3), 60, 0)["images"]):
        (folder := tmp_path / f"train/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        if number % 4 == 0:
            (folder / f"{number}.png").write_bytes(b"no %d" % number)
    changes = detectors('{ name = "odin", temperature = 1, epsilon = 1e-9 }'), ('"train.npz"', '"train"')
    path = written(
        tmp_path, QUICK, *changes, ('"test.npz"', '{ path = "test.npz" }'), ('category = "a"', "fit_head = false")
    )
    with np.load(path.with_name("test.npz")) as test:
        np.savez(path.with_name("test.npz"), images=test["images"])
    assert len(study.run(path, tmp_path, progress=False).record["unreadable"]) == 15
    plan = study.dry_run(path, tmp_path)
    (reading,) = plan.detectors[0].readings(plan.models[0].std)
    val = trajkern.Activations.concatenate(ModelRunner(plan, plan.models[0], "cpu", 8).rows(plan.splits.val, [reading]))
    assert 2 < len(val) < len(plan.splits.val.images)
    assert val.readings[reading.key][0].numpy() == pytest.approx(val.logits.numpy(), abs=1e-4)


def test_the_kept_scores_give_the_table_and_outlive_the_cache(run, tmp_path):
    outcome = run(detectors('"knn", "msp"'))
    shutil.rmtree(tmp_path / "out/cache")
    for row in outcome.results.itertuples():
        with np.load(tmp_path / "out" / row.scores) as scores:
            assert 100 * trajkern.metrics.auroc(scores["id"], scores[f"ood/{row.dataset}"]) == pytest.approx(row.auroc)
            assert 100 * scores["id_correct"].mean() == pytest.approx(row.accuracy)
    names = pd.read_csv(tmp_path / "out/scores/images.csv")
    assert names.groupby("set", sort=False).size().to_dict() == {
        "id": 60,
        "ood/grey": 30,
        "ood/yellow": 30,
        "ood/noise": 20,
    }


def test_each_detector_is_costed_alone(run, tmp_path, monkeypatch):
    timed = []
    monkeypatch.setattr(evaluation, "milliseconds", lambda work, _: timed.append(work().shape) or 64.0)
    run(detectors('"mine.py:Mine", "mds", "knn", "msp", "odin"'), ("ood_val =", "tune = false\nood_val ="))
    costs = pd.read_csv(tmp_path / "out/costs.csv").set_index("detector")
    assert (timed, set(costs["score_ms"])) == ([(32,)] * 5, {2.0})
    assert costs["extra_passes"].to_dict() == {"mine": 0, "mds": 0, "knn": 0, "msp": 0, "odin": 2}
    assert (costs["extra_ms"].drop("odin") == 0).all()
    sizes = costs["size_bytes"]
    width = study.dry_run(tmp_path / "study.toml", tmp_path).models[0].sample.features.shape[1]
    assert (
        sizes["msp"] < 100 < 4 * width**2 < sizes["mine"] == sizes["mds"]
    )  # each counts the Gaussians that they share
    assert sizes["knn"] == pytest.approx(4 * 255 * width, rel=0.1)
    assert json.loads((tmp_path / "out/study.json").read_text())["costs"][0]["size_bytes"] == sizes["mine"]


def test_supported_names_what_the_model_cannot_run(tmp_path):
    headless = ('category = "a",', "arguments = { outputs = 0 }, fit_head = false,")
    plan = study.dry_run(
        written(tmp_path, detectors('"supported", { name = "knn", k = 2, label = "knn" }'), headless), tmp_path
    )
    reasons = {each["detector"]: each["reason"] for each in plan.omitted("unsupported")}
    labels = [each.label for each in plan.detectors_on(plan.models[0])]
    assert sorted([*labels, *reasons]) == trajkern.list_detectors(conditional=True)
    assert ("no head" in reasons["msp"], "text_embeddings" in reasons["mcm"], "mds" in labels) == (True, True, True)
    assert "cannot run on first: it needs logits" in str(plan)


def test_the_dry_run_shows_costs_and_all_leaves_out_what_is_huge(tmp_path, monkeypatch):
    monkeypatch.setattr("trajkern.study.config.support._MOST_BYTES_IN_ALL", 0)
    monkeypatch.setitem(_VALUES, "gmm", lambda *_: 5e9)
    text = str(study.dry_run(written(tmp_path, detectors('"all"')), tmp_path))
    assert 'gmm left out of "all" on first: it would keep about 20.0 GB' in text
    rows = {line.split()[0]: line.split()[1:] for line in text.partition("Costs on first")[2].splitlines()[1:]}
    points = int(rows["odin"][0])
    assert rows["odin"][1:3] == ["2", f"{2 * (points * (45 + 30) + 140):,}"]
    assert (rows["msp"], rows["knn"][-1], "gmm" in rows) == (["1", *"----"], "kB", False)


@pytest.mark.slow
def test_worker_processes_run_a_users_detector_over_seeds(tmp_path):
    changes = detectors('"mine.py:Mine", "mine.py:fused", "odin", "mds-odin"'), ("bootstrap = 20", "seeds = [0, 1]")
    study.run(written(tmp_path, *changes), tmp_path / "alone")
    local = ("--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    finished = in_a_new_process(tmp_path, "-m", "torch.distributed.run", *local, "--local-addr=127.0.0.1")
    assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "results.csv").read_bytes() == (tmp_path / "alone/results.csv").read_bytes()
    assert len(pd.read_csv(tmp_path / "results.csv")) == 2 * 4 * 3


@pytest.mark.filterwarnings("ignore")
def test_the_estimated_sizes_are_near_the_saved_ones():
    random, shape = torch.Generator().manual_seed(0), Shape(900, 13, 150, 17, (40, 70, 110, 150))
    head = torch.eye(shape.logits, shape.features), torch.zeros(shape.logits)

    def rows(count):
        labels = torch.arange(count) % shape.classes
        features = (torch.randn(count, shape.features, generator=random) + 6 * head[0][labels]).relu()
        states = [torch.randn(count, width, generator=random) for width in shape.states]
        return trajkern.Activations(features, features @ head[0].T, states, labels)

    every = map(trajkern.create_detector, trajkern.list_detectors())
    plain = [each for each in every if not each.readings]
    plain = [each.with_settings(epochs=1) if each.settings.get("epochs") else each for each in plain]
    trajkern.fit_together(plain, rows(shape.rows), rows(90), head, progress=False)
    sizes = {each.name: (saved_bytes(each) + 20_000, estimated_bytes(each, shape) + 20_000) for each in plain}
    assert {name: pair for name, pair in sizes.items() if max(pair) > 2.5 * min(pair)} == {}
