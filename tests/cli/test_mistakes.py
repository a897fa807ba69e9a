"""What the commands show to a new user, and what they say of that user's mistakes."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from trajkern.cli import main


def test_training_images_are_shown_without_the_fitters_folders(run, prepared, monkeypatch):
    assert run("score scorer test/blue/0.png --out a.csv --report a.html")[0] == 0
    page = Path("a.html").read_text("utf-8")
    assert (prepared.name in page, page.count(str(Path(".../blue"))), page.count("data:image/jpeg")) == (False, 3, 4)
    monkeypatch.chdir(prepared)
    assert run("explain scorer test/blue/0.png --neighbours 3")[1].count(f"  {Path('train/blue')}") == 3


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    rows = np.random.default_rng(0).normal(size=(200, 6))
    (folder / "photos/train").mkdir(parents=True)
    (folder / "photos/train/cat.png").touch()
    np.savez(folder / "known.npz", vectors=rows[:100], labels=np.arange(100) % 2)
    others = {"new": rows[100:], "far": rows[100:] + 50, "narrow": rows[:, :3], "holes": rows * np.nan}
    for name, array in others.items():
        np.save(folder / name, array)
    assert main(["fit", f"{folder}/known.npz", "--out", f"{folder}/digits.safetensors"]) == 0
    return folder


@pytest.fixture
def errors_of(vectors, monkeypatch, capsys):
    monkeypatch.chdir(vectors)

    def command(line):
        with suppress(SystemExit):
            main(line.split())
        return capsys.readouterr().err.replace("\\", "/")

    return command


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("fit phtos/trian --model m --out x", "photos/train"),
        ("fit known.npy --out x", "known.npz"),
        ("fit new.npy --labels narow.npy --out x", "narrow.npy"),
        ("fit new.npy --out photo/x", "photos"),
        ("score digit.safetensors new.npy --out x", "digits.safetensors"),
        ("score digits.safetensor new.npy --out x", "digits.safetensors"),
        ("explain digits.safetensors photos/train/cat.jpg", "photos/train/cat.png"),
        ("scor digits.safetensors new.npy", "score"),
        ("score tiles.safetensors new.npy --out x", None),
        ("fit photos/test --model m --out x", None),
        ("fit phtos/test --model m --out x", None),
    ],
)
def test_a_mistyped_path_gets_a_suggestion_only_if_one_is_close(errors_of, line, meant):
    errors = errors_of(line)
    assert "error" in errors
    assert re.findall(r"did you mean '(.*?)'", errors) == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("fit holes.npy", "row 0 of holes.npy has a NaN"),
        ("fit new.npy --val narrow.npy", "narrow.npy has 3 columns"),
        ("update digits.safetensors new.npy", "new.npy has none: pass --labels"),
        ("calibrate digits.safetensors narrow.npy", "narrow.npy has 3 columns"),
        ("calibrate digits.safetensors holes.npy", "row 0 of holes.npy has a NaN"),
        ("calibrate digits.safetensors known.npz", "the calibration data overlaps the fitted data"),
    ],
)
def test_the_data_is_called_what_the_user_typed(errors_of, line, said):
    errors = errors_of(f"{line} --out out.safetensors")
    assert said in errors
    assert not re.search(r"\b(train|val)\b", errors)


def test_calibrating_on_what_was_flagged_is_told(errors_of):
    assert "flagged 100% of the new calibration data" in errors_of("calibrate digits.safetensors far.npy --out x.out")
    assert errors_of("calibrate digits.safetensors new.npy --out x.out") == ""
