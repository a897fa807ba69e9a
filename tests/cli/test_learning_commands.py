import csv
import shutil
from pathlib import Path

import numpy as np

from trajkern import storage


def test_update_and_calibrate_on_images(run):
    shutil.move("train/blue", Path("more").mkdir() or "more/blue")
    assert run("fit train --model model --out file")[0] == 0
    Path("more/blue/broken.png").touch()
    metadata = storage.read_metadata("file")
    status, out, _ = run("update file more")
    assert (status, "New classes (1): blue\nUpdated default with 40 images" in out) == (3, True)
    assert "on 45 images" in run("calibrate file test --out other")[1]
    assert storage.read_metadata("other") == metadata
    with storage.read("scorer") as (fitted, _), storage.read("other") as (calibrated, _):
        assert calibrated["preprocess"] == fitted["preprocess"] is not None
    assert run("score other test/blue --out out.csv")[::2] == (0, "")
    with open("out.csv", encoding="utf-8") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {"blue"}


def test_a_file_that_cannot_go_on_says_so_before_an_image_is_read(run):
    assert run("fit train --model model --out file --detector trajectory --set epochs=1")[0] == 0
    Path("test/blue/0.png").write_bytes(b"")
    status, _, err = run("update file test")
    assert (status, "cannot go on learning" in err, "0.png" in err) == (1, True, False)
    np.save("x", np.eye(3))
    assert "was fitted with a model, so it takes images" in run("calibrate file x.npy")[2]


def test_the_precision_of_the_fit_is_used_by_every_later_command(run):
    def scores(line):
        assert run(f"score {line} --out out.csv")[0] == 0
        with open("out.csv", encoding="utf-8") as file:
            return [row["score"] for row in csv.DictReader(file)]

    assert run("fit train --model model --out file --precision bfloat16")[0] == 0
    low = scores("file test/blue")
    assert low != scores("scorer test/blue --precision float32")
    assert run("calibrate file test")[0] == 0
    assert scores("file test/blue --precision bfloat16") == low
    for line in ("score file test --out new.csv", "update file test", "calibrate file test"):
        status, _, err = run(f"{line} --precision float32")
        assert (status, "was fitted in bfloat16" in err) == (1, True)
    np.save("x", np.eye(3))
    assert "leave out --precision" in run("fit x.npy --out vectors --precision bfloat16")[2]
