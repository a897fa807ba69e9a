"""A kill, Ctrl-C or a full disk leaves the earlier file whole, and a rerun succeeds."""

import errno
import os
import resource
import signal
import zlib
from itertools import count, product
from pathlib import Path

import pytest
import torch
from children import in_a_child, needs_linux
from tiny_net import TinyNet, batches

from trajkern import Scorer
from trajkern.cli import main
from trajkern.io import tensor_file
from trajkern.io.atomic import replacing
from trajkern.ops import KnnBank

pytestmark = [needs_linux, pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")]


def signal_at(number, write):
    """When that draft is complete, and has not yet taken its place."""
    writes = count(1)
    os.fsync = lambda _: next(writes) == write and os.kill(os.getpid(), number)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


FAULTS = {
    "kill": (lambda write: signal_at(signal.SIGKILL, write), -signal.SIGKILL),
    "Ctrl-C": (lambda write: signal_at(signal.SIGINT, write), 130),
    "full disk": (lambda _: fill_the_disk(), 1),
}
COMMANDS = {
    "fit": ("fit train --model model --detector mds --out out/scorer", 1),
    "score": ("score scorer train --out out/scores.csv", 1),
    "study": ("study study.toml --cache cache --out out", 8),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    pytest.importorskip("timm")
    pytest.importorskip("trajkern.study")
    import samples
    import tiny_study

    folder = tmp_path_factory.mktemp("inputs")
    samples.write_images(folder / "train", 20, seed=0)
    samples.write_model(folder / "model", seed=0)
    tiny_study.write(folder, (tiny_study.FILE.splitlines()[1], 'detectors = ["msp"]'))
    assert main(f"fit {folder}/train --model {folder}/model --detector knn --out {folder}/scorer".split()) == 0
    return folder


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        pytest.param(command, fault, marks=[pytest.mark.slow] * (command == "study" and fault != "kill"))
        for command, fault in product(COMMANDS, FAULTS)
    ],
)
def test_a_command(inputs, command, fault, tmp_path, monkeypatch):
    (line, write), (begin, status) = COMMANDS[command], FAULTS[fault]
    monkeypatch.chdir(tmp_path)
    for each in inputs.iterdir():
        Path(each.name).symlink_to(each)
    Path("out").mkdir()
    earlier = [Path(line.split()[-1])] if command != "study" else [Path("out/results.csv"), Path("out/report.html")]
    for path in earlier:
        path.write_text("earlier")

    def fail():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        begin(write)
        return main(line.split())

    assert in_a_child(fail) == status
    assert [path.read_text() for path in earlier] == ["earlier"] * len(earlier)
    assert bool(list(tmp_path.rglob(".trajkern-*"))) == (fault == "kill")
    assert main(line.split()) == 0
    assert all(path.stat().st_size > 1000 for path in earlier)
    assert not list(tmp_path.rglob(".trajkern-*"))


def test_a_full_disk_is_an_os_error_that_names_the_file(tmp_path):
    scorer = Scorer(TinyNet(), "knn").fit(batches(150))

    def save():
        fill_the_disk()
        with pytest.raises(OSError, match="too large") as caught:
            scorer.save(tmp_path / "scorer")
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "scorer"))

    assert in_a_child(save) == 0


def test_a_living_writers_draft_is_left_alone(tmp_path):
    with replacing(path := tmp_path / "file") as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "first")]


@pytest.mark.parametrize("step", [(Path, "write_text"), (os, "rmdir"), (os, "unlink")], ids=lambda step: step[1])
def test_the_next_write_clears_what_a_kill_leaves_before_or_after_the_draft(tmp_path, step):
    def write():
        with replacing(tmp_path / "file") as draft:
            draft.write_text("whole")

    def killed():
        setattr(*step, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        write()

    assert in_a_child(killed) == -signal.SIGKILL
    assert list(tmp_path.glob(".trajkern-*"))
    write()
    assert os.listdir(tmp_path) == ["file"]


def test_an_earlier_releases_empty_folder_is_cleared(tmp_path):
    (tmp_path / f".trajkern-{zlib.crc32(b'file'):08x}-k3_x9a0q").mkdir()
    with replacing(tmp_path / "file") as draft:
        draft.touch()
    assert os.listdir(tmp_path) == ["file"]


def test_a_missing_folder_is_named_and_not_made(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"), replacing(tmp_path / "missing" / "file"):
        pass
    assert not os.listdir(tmp_path)


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as draft:
        draft.write_text("new")
        torch.ones(3).numpy().tofile(draft.with_name("file.data"))  # as ONNX does for a large model
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)
    assert (tmp_path / "file.data").stat().st_size == 12


def test_a_file_that_is_replaced_as_it_opens_is_read_whole(tmp_path, monkeypatch):
    def replace_first(*arguments, **options):
        monkeypatch.undo()
        KnnBank(torch.ones(3, 2)).save(path)
        return tensor_file.safe_open(*arguments, **options)

    KnnBank(torch.zeros(50, 2)).save(path := tmp_path / "bank")
    monkeypatch.setattr(tensor_file, "safe_open", replace_first)
    assert KnnBank.load(path).rows.tolist() == [[1, 1]] * 3
