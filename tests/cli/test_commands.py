"""The commands as a user runs them, on a tiny model with random weights."""

import csv
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from samples import write_model

import trajkern
from trajkern.data import find_images, read_image
from trajkern.models import load_model


def rows(path="scores.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_table_holds_what_the_scorer_gives_in_python(run):
    status, out, _ = run("score scorer test --out scores.csv --batch-size 45")
    loaded, paths = load_model("model"), find_images("test").paths
    images = torch.stack([loaded.preprocess(read_image(path)) for path in paths])
    expected = trajkern.Scorer.load("scorer", loaded.model)(images)

    table = rows()
    assert status == 0
    assert list(table[0]) == ["path", "label", "score", "p_value", "is_ood"]
    assert [Path(row["path"]) for row in table] == paths
    assert [row["label"].lstrip("'") for row in table] == [path.parent.name for path in paths]
    assert [float(row["score"]) for row in table] == pytest.approx(expected.score.tolist(), abs=0.05)
    assert [row["is_ood"] for row in table] == [str(float(row["p_value"]) <= 0.05) for row in table]
    assert f"Flagged {sum(row['is_ood'] == 'True' for row in table)} of 45" in out


def test_unlike_images_are_flagged(run):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)).save("noise.png")
    assert run("score scorer noise.png --out scores.csv")[0] == 0
    assert [row["is_ood"] for row in rows()] == ["True"]


def test_a_list_scored_twice_keeps_its_order_and_each_score_its_name(run):
    names = [str(path) for path in np.random.default_rng(0).permutation(find_images("test").paths)[:9]]
    Path("list.txt").write_text("\n".join(names), encoding="utf-8")
    run("score scorer test --out all.csv --batch-size 1")
    run("score scorer list.txt --out first.csv --batch-size 1")
    run("score scorer list.txt --out second.csv --batch-size 1")
    by_name = {row["path"]: row for row in rows("all.csv")}
    assert rows("first.csv") == rows("second.csv") == [by_name[name] for name in names]


def test_names_do_not_become_formulas(run):
    shutil.copy("test/=red/0.png", "@SUM(1).png")
    run("score scorer @SUM(1).png --out scores.csv")
    assert [(row["path"], row["label"]) for row in rows()] == [(os.path.join(".", "@SUM(1).png"), "'=red")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_a_name_that_is_not_utf_8_is_escaped(run):
    shutil.copy("test/blue/0.png", os.fsdecode(b"test/caf\xe9.png"))
    assert run("score scorer test --out scores.csv")[0] == 0
    assert "test/caf\\udce9.png" in [row["path"] for row in rows()]


def test_a_broken_image_is_named_and_the_rest_are_scored(run):
    Path("test/blue/3.png").write_bytes(Path("test/blue/3.png").read_bytes()[:200])
    status, _, err = run("score scorer test --out scores.csv")
    assert status == 3
    assert f"cannot read {Path('test/blue/3.png')}" in err
    assert len(rows()) == 44


def test_fit_goes_on_past_a_broken_image(run):
    Path("train/blue/3.png").write_text("<html>404</html>")
    status, out, err = run("fit train --model model --out new --detector mds")
    assert (status, "3.png" in err, "on 119 images" in out) == (3, True, True)
    assert run("score new test --out scores.csv")[0] == 0


def test_fit_options_reach_the_scorer(run):
    options = "--detector knn+trajectory --set k=3 --false-alarm-rate 0.2 --layers layer1 layer2 --no-fit-head"
    assert run(f"fit train --val test --model model --out new {options}")[0] == 0
    scorer = trajkern.Scorer.load("new", load_model("model").model)
    assert (scorer.detector.name, scorer.false_alarm_rate) == ("knn+trajectory", 0.2)
    assert (scorer.layers, scorer.head_fitted) == (["layer1", "layer2"], False)


def test_images_with_no_classes_and_a_file_of_weights(run):
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), "weights.pt")
    fit = "fit train/blue --model weights.pt --architecture test_resnet --out new"
    assert run(fit)[0] == 0
    Path("weights.pt").rename("moved.pt")
    status, _, err = run("score new test/blue --out scores.csv")
    assert (status, "--model" in err) == (1, True)
    assert run("score new test/blue --out scores.csv --model moved.pt")[0] == 0
    assert {row["label"] for row in rows()} == {""}


def test_the_rate_can_change_at_scoring_time(run):
    run("score scorer test --out scores.csv --false-alarm-rate 0.5")
    assert [row["is_ood"] for row in rows()] == [str(float(row["p_value"]) <= 0.5) for row in rows()]
    assert any(0.05 < float(row["p_value"]) <= 0.5 for row in rows())


def test_other_weights_are_refused(run):
    write_model(Path("other"), seed=1)
    status, _, err = run("score scorer test --out scores.csv --model other")
    assert (status, "fitted on other weights" in err) == (1, True)


def test_a_scorer_saved_from_python_needs_its_model_named(run):
    trajkern.Scorer.load("scorer", load_model("model").model).save("bare")
    assert "pass --model" in run("score bare test --out scores.csv")[2]
    assert run("score bare test --out scores.csv --model model")[0] == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        # The model is no model in these, so each is found before the long work.
        ("fit nowhere --model ./none --out new", 1, "nowhere does not exist"),
        ("fit list.txt --model ./none --out new", 1, "gone.png, named in list.txt, does not exist"),
        ("fit train --model ./none --out nowhere/new", 1, "cannot write"),
        ("fit train --model ./none --out test", 1, "it is a folder"),
        ("fit train --model ./none --out new --detector best", 1, "no detector 'best'"),
        ("fit train --model ./none --out new --set depth=3", 1, "no setting 'depth'"),
        ("fit train/blue --model ./none --out new --detector mds", 1, "needs classes"),
        ("fit train --val train --model ./none --out new", 1, "--val must be apart"),
        ("score scorer list.txt --model ./none --out new", 1, "gone.png, named in list.txt, does not exist"),
        ("score scorer test --model ./none --out scorer", 1, "one of the inputs"),
        ("score scorer test --model ./none --out test/blue/0.png", 1, "one of the inputs"),
        ("score scorer test --model model/model.safetensors --out model/model.safetensors", 1, "one of the inputs"),
        ("fit train --val test --model ./none --out test/blue/0.png", 1, "one of the inputs"),
        ("fit train --model ./none --out new", 1, "./none is neither"),
        ("fit train --model model --out new --false-alarm-rate 5", 1, "between 0 and 1"),
        ("fit train --model model --out new --false-alarm-rate 0.01", 1, "needs at least 99 calibration samples"),
        ("fit train --model model --out new --layers layer9", 1, "candidates"),
        ("score nothing test --out new", 1, "no scorer file"),
        ("score list.txt test --out new", 1, "not a saved scorer"),
        ("score scorer empty.png --out new", 1, "no image in empty.png could be read"),
        ("score scorer test --out new --device cuda:99", 2, "cannot use 'cuda:99'"),
        ("score scorer test --out new --batch-size 0", 2, "at least 1"),
        ("fit train --model model --out new --set k", 2, "NAME=VALUE"),
        ("", 2, "COMMAND"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(run, line, status, message):
    Path("list.txt").write_text("test/blue/0.png\ngone.png\n")
    Path("empty.png").touch()
    before = set(Path().iterdir())
    result = run(line)
    assert result[0] == status
    assert message in result[2].splitlines()[-1]
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left on device"), 1)]
)
def test_a_failure_while_writing_leaves_the_earlier_table_whole(run, monkeypatch, error, status):
    def fail(_):
        raise error

    Path("scores.csv").write_text("earlier")
    before = set(Path().iterdir())
    monkeypatch.setattr(os, "fsync", fail)
    assert run("score scorer test --out scores.csv")[0] == status
    assert (Path("scores.csv").read_text(), set(Path().iterdir())) == ("earlier", before)


def test_a_traceback_on_request(run):
    with pytest.raises(FileNotFoundError):
        run("score scorer nowhere --out new --traceback")


def test_info_says_which_back_end_runs_and_why(run):
    status, out, _ = run("info")
    assert status == 0
    assert all(name in out and reason in out for name, reason in trajkern.ops.describe_backends().items())


def test_a_new_process_without_the_optional_packages_gets_the_install_command():
    program = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['timm', 'torchvision', 'transformers', 'sklearn']));"
        "runpy.run_module('trajkern', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program, "demo"], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "pip install scikit-learn" in result.stderr
    assert "Traceback" not in result.stderr


def test_keeping_the_models_head_without_val_says_to_pass_val(run):
    line = "fit train --model model --out own --detector msp --no-fit-head"
    (status, _, err), (_, _, with_val) = run(line), run(f"{line} --val test")
    assert status == 0
    assert "trajkern: warning: THE FALSE-ALARM RATE MAY BE FAR ABOVE 5%" in err
    assert "--val" in err
    assert "warning" not in with_val
