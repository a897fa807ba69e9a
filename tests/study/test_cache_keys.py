"""What the keys of the cache follow, and what they ignore."""

import subprocess
import sys

import pytest
import torch
from PIL import Image

from trajkern import Activations
from trajkern.data import images, open_images
from trajkern.detectors import Detector, create_detector
from trajkern.detectors.methods import logits
from trajkern.study.config import installed_code, models
from trajkern.study.config.code_keys import code_key, model_code_key
from trajkern.study.config.detectors import _study_detector
from trajkern.study.config.digests import content_digests
from trajkern.study.config.spec import DetectorSpec, ModelSpec
from trajkern.study.config.splits import Split
from trajkern.study.config.user_code import named_code
from trajkern.study.running.cache import shards_of

CODE = '''
import functools, logging, threading
import torch
import keyed_helper
from trajkern.detectors import Component, Detector, register, uses
from trajkern.ops import fused

LOG, LOCK = logging.getLogger("mine"), threading.Lock()
SCALE, TABLE, WEIGHTS, NAMES = 2, {"a": [10]}, torch.zeros(5000), {"x", "y", "z"}

def unused():
    return 11

@functools.lru_cache
def cached(offset=12):
    return offset

@torch.no_grad()
def decorated():
    import keyed_lazy
    return keyed_lazy.VALUE + 13

def adder(step):
    return lambda x: x + step

add, bound = adder(14), functools.partial(max, 15)

class Part(Component, kind="keyed-part"):
    def evaluate(self, batch):
        return 16

class Base(Detector):
    @property
    def shift(self):
        return 17

@register("keyed")
class Mine(Base):
    """Says."""
    needs = ("features",)
    order: float = 18
    part: Part = uses(lambda self: Part())

    def evaluate(self, batch):
        """Does."""  # a comment
        with LOCK:
            LOG.debug(NAMES)
        return -(keyed_helper.helper() + SCALE + TABLE["a"][0] + WEIGHTS + cached() + decorated() + add(0) + bound(0))

    @fused
    def _score(self, x):
        return (x * 19,)
'''
FILES = {"mine.py": CODE, "keyed_helper.py": "def helper():\n    return 20\n", "keyed_lazy.py": "VALUE = 21\n"}


@pytest.fixture(scope="module")
def key_after(tmp_path_factory):
    """Gives the key of the detector in FILES once `old` is replaced by `new`, all in one process and one folder."""
    folder = tmp_path_factory.mktemp("code")

    def key(old="", new=""):
        assert old in "".join(FILES.values())
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        return _study_detector(DetectorSpec(name="mine.py:Mine"), False, folder).code

    key.folder = folder
    return key


@pytest.mark.parametrize(
    "edit",
    [
        *((str(number), "99") for number in (10, *range(12, 22))),
        ("return -(", "return +("),
        ("NAMES = 2,", "NAMES = 3,"),
        ("zeros(5000)", "zeros(5000).index_fill(0, torch.tensor([2500]), 1)"),
    ],
)
def test_an_edit_to_anything_that_a_detector_reaches_changes_its_key(key_after, edit):
    assert key_after() != key_after(*edit)


@pytest.mark.parametrize("edit", [("11", "99"), ("Says.", "Tells."), ("Does.", "Acts."), ("# a comment", "\n\n")])
def test_an_edit_that_cannot_change_a_score_keeps_the_key(key_after, edit):
    assert key_after() == key_after(*edit)


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process(key_after):
    expected = key_after()
    program = (
        "import pathlib, trajkern.study.config.detectors as d;"
        "print(d._study_detector(d.DetectorSpec(name='mine.py:Mine'), False, "
        f"pathlib.Path({str(key_after.folder)!r})).code)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == expected


def test_a_file_is_run_again_without_a_clash_and_leaves_no_detector_behind(key_after):
    key_after()
    with named_code("mine.py:keyed", key_after.folder) as found:
        assert type(create_detector("keyed")) is found
    with pytest.raises(ValueError, match="no detector 'keyed'"):
        create_detector("keyed")


def test_files_in_two_folders_each_get_the_helper_beside_them(tmp_path, caplog):
    for version in ("old", "new"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "twin_helper.py").write_text(f"VERSION = {version!r}")
        (tmp_path / version / "mine.py").write_text("from twin_helper import VERSION\ndef made(): return VERSION")
    for version in ("old", "new", "old"):
        with named_code(f"{version}/mine.py:made", tmp_path) as made:
            assert made() == version
    assert "have one name" in caplog.text


def test_a_module_that_a_factory_imports_when_it_is_called_is_read_again_after_an_edit(tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    import late_layers\n    return late_layers.NET, print")
    spec, slopes = ModelSpec(factory="net.py:build"), []
    for slope in (0.1, 0.2):
        (tmp_path / "late_layers.py").write_text(f"import torch\nNET = torch.nn.LeakyReLU({slope})")
        model, _ = models._load_as_given(spec, models._factory(spec.factory, tmp_path), None, tmp_path)
        slopes.append(model.negative_slope)
    assert slopes == [0.1, 0.2]


def test_a_users_module_called_datasets_is_not_taken_for_the_library(tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text("")
    monkeypatch.delitem(sys.modules, "datasets", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert not installed_code.is_installed("datasets")


def test_a_built_in_is_keyed_by_its_own_code_and_not_by_its_neighbours(monkeypatch):
    def keys():
        return [_study_detector(DetectorSpec(name=name), True).code for name in ("mls", "mls+knn", "msp", "knn")]

    before = keys()
    acts = Activations(torch.randn(120, 4), torch.randn(120, 3))
    create_detector("mls+knn").fit(acts).score(acts)
    assert keys() == before
    monkeypatch.setattr(logits.MaxLogit, "evaluate", lambda self, batch: -batch.logits.amax(1))
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [False, False, True, True]


@pytest.mark.parametrize(
    ("file", "matters"),
    [("ops/knn/bank.py", True), ("ops/_cpu.so", True), ("core/metrics.py", True), ("study/report/page.py", False)],
)
def test_the_kernels_and_the_metrics_are_in_every_key(monkeypatch, file, matters):
    before = installed_code.shared_key.__wrapped__()
    monkeypatch.setitem(installed_code._FILES, file, "edited")
    assert (installed_code.shared_key.__wrapped__() != before) == matters


def test_an_installed_package_is_keyed_by_its_files(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages/keyed_package").mkdir(parents=True)
    (folder / "__init__.py").write_text("class Theirs: ...")
    monkeypatch.syspath_prepend(folder.parent)
    before = code_key(theirs := __import__("keyed_package").Theirs)
    (folder / "other.py").write_text("upgraded = True")
    installed_code.installed_key.cache_clear()
    assert code_key(theirs) != before


def test_a_file_that_a_setting_names_is_in_the_key(tmp_path):
    class Reads(Detector):
        weights: str = ""

    keys = set()
    for content in ("first", "second"):
        (tmp_path / "w.txt").write_text(content)
        detector = _study_detector(DetectorSpec(factory=Reads, weights="w.txt"), False, tmp_path)
        keys.add(detector.code)
    assert (len(keys), detector.template.weights) == (2, str(tmp_path / "w.txt"))


def test_a_models_key_follows_its_code_but_not_a_counter():
    calls = []

    def rare(x):
        return calls.append(x) or x.clamp_max(1e6)

    def build():
        return rare

    before = model_code_key(build)
    rare(torch.ones(1))
    assert model_code_key(build) == before
    rare.__code__ = (lambda x: calls.append(x) or x.clamp_max(1e7)).__code__
    assert model_code_key(build) != before


@pytest.mark.parametrize("change", ["code", "pillow"])
def test_the_activations_of_files_follow_the_decoder(tmp_path, monkeypatch, change):
    Image.new("RGB", (2, 2)).save(tmp_path / "0.png")

    def keys():
        files = open_images(tmp_path)
        split = Split("files", files, content_digests(files, False))
        return next(shards_of(split)).key, split.hash

    shard, split = keys()
    assert keys() == (shard, split)
    if change == "code":
        monkeypatch.setattr(images, "to_rgb", lambda image: image.convert("L").convert("RGB"))
    else:
        monkeypatch.setattr("trajkern.study.config.code_keys.installed_key", lambda *_: "99.0")
    assert (keys()[0] != shard, keys()[1]) == (True, split)
