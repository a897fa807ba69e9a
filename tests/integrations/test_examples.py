"""Runs the examples in the manual that involve other libraries, and that of tuning."""

import re
from pathlib import Path

import pytest
import torch
from tiny_net import TinyNet, batches, images, outliers

import trajkern

DOCS = Path(__file__).parents[2] / "docs" / "reference"
pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


def example(page, heading, **names):
    section = re.split("^## ", (DOCS / page).read_text(encoding="utf-8").partition(f"# {heading}\n")[2], flags=re.M)[0]
    names = {"trajkern": trajkern, "torch": torch, "model": TinyNet(), "train": batches(300)} | names
    exec("".join(re.findall("```python\n(.*?)```", section, re.S)), names)
    return names


def test_pytorch_ood():
    pytest.importorskip("pytorch_ood")
    test = [*batches(60, seed=1), (outliers(40), torch.full((40,), -1))]
    assert example("integrations.md", "pytorch-ood", test=test)["results"]["AUROC"] > 0.99


def test_openood(openood, monkeypatch):
    class Evaluator:
        """The real one downloads its data, and needs a GPU."""

        def __init__(self, net, id_name, postprocessor):
            assert isinstance(postprocessor, openood.postprocessors.BasePostprocessor)
            postprocessor.setup(net, {"train": batches(300), "val": batches(60, seed=1)}, {"val": [outliers(20)]})
            self.eval_ood = lambda: postprocessor.postprocess(net, torch.cat([images(1, seed=2)[0], outliers(1)]))[1]

    monkeypatch.setitem(
        __import__("sys").modules, "openood.evaluation_api", type("Module", (), {"Evaluator": Evaluator})
    )
    inside, outside = example("integrations.md", "OpenOOD")["table"]
    assert inside > outside


def test_scikit_learn():
    digits, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    known, new = digits[labels < 5], digits[labels >= 5]
    names = example("integrations.md", "scikit-learn", X=known[::2], y=labels[labels < 5][::2], X_new=new)
    assert (names["pipeline"].predict(known[1::2]) == -1).mean() < 0.12
    assert (names["flags"] == -1).mean() > 0.5


def test_torch_compile():
    names = example("integrations.md", "torch.compile", rows=torch.eye(60))
    assert names["score"](torch.eye(2, 60)).tolist() == [-2, -2]


def test_export(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    scorer = trajkern.Scorer(TinyNet(), "knn").fit(batches(300))
    pixels = torch.cat([images(3, seed=2)[0], outliers(2)])
    names = example("integrations.md", "Export", scorer=scorer, images=pixels)
    assert names["is_ood"].tolist() == scorer(pixels).is_ood.tolist()


def test_tuning():
    names = example(
        "tuning.md", "Tuning", id_val=batches(90, seed=1), ood_val=[outliers(30) / 4], val=batches(60, seed=2)
    )
    assert names["scorer"].detector.name == names["ranking"].trials[0].name
