"""A fitted Scorer, model included, as a `torch.export` program and as an ONNX file."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from synthetic_paths import assert_close
from tiny_net import TinyNet, batches, images, outliers, trained_net

import trajkern
from trajkern import Scorer
from trajkern.errors import ExportError, NotFittedError
from trajkern.ops import LinearSurprise, fold_roots
from trajkern.ops.base import exportable
from trajkern.ops.select import count_at_most

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

PIXELS = torch.cat([images(20, seed=1)[0], outliers(9) / 3])
TOLERANCE = 1e-3


def run_onnx(path, pixels):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {"images": pixels.numpy()})
    return {output.name: torch.from_numpy(value) for output, value in zip(session.get_outputs(), values, strict=True)}


def assert_same(run, scorer, pixels):
    expected = scorer(pixels)
    for outputs in (run(pixels), {k: torch.cat([v, run(pixels[1:])[k]]) for k, v in run(pixels[:1]).items()}):
        assert list(outputs) == ["logits", "label", "score", "p_value", "is_ood"]
        assert_close(outputs["score"], expected.score, TOLERANCE)
        assert_close(outputs["logits"], expected.logits)
        assert torch.equal(outputs["label"], expected.label)
        assert (outputs["p_value"] - expected.p_value).abs().max() <= 1.001 / (scorer.calibration_size + 1)
        assert torch.equal(outputs["is_ood"], outputs["p_value"] <= scorer.false_alarm_rate)


# With the tests below, these use every op, the head and a reading. The others are in the slow tier.
QUICK = {"rmdspp", "ash+ats"}
EXPORTED = [
    *sorted({*trajkern.list_detectors()} - {"odin", "adascale", "nac", "grad-uncertainty"} | {"rankfeat"}),
    *("msp+trajectory", "ash+ats"),
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in EXPORTED]
)
def test_every_detector_at_any_batch_size(name, tmp_path):
    scorer = Scorer(TinyNet().train(), name).fit(batches(300, names=[3, 7, 42]))
    before = scorer(PIXELS).score
    program = scorer.export(PIXELS[:1])
    assert "trajkern" not in program.graph_module.code
    assert_same(program.module(), scorer, PIXELS)
    trajkern.scorer.export.export_onnx(program, scorer._state, tmp_path / "scorer.onnx")
    assert_same(lambda pixels: run_onnx(tmp_path / "scorer.onnx", pixels), scorer, PIXELS)
    assert scorer.model.training
    assert torch.equal(scorer(PIXELS).score, before)
    broken = PIXELS[:3].clone()
    broken[0, 0, 0, 0], broken[1, 0, 0, 0] = torch.nan, torch.inf
    assert_close(run_onnx(tmp_path / "scorer.onnx", broken)["score"].isneginf(), [1, 1, 0])


def test_the_default_with_all_its_terms_runs_without_trajkern(tmp_path):
    scorer = Scorer(trained_net()).fit(batches(300), batches(150, seed=5))
    assert {"doubt", "path"} <= scorer.detector.moments.keys()
    torch.export.save(program := scorer.export(PIXELS), tmp_path / "scorer.pt2")
    trajkern.scorer.export.export_onnx(program, scorer._state, tmp_path / "scorer.onnx")
    assert_same(lambda pixels: run_onnx(tmp_path / "scorer.onnx", pixels), scorer, PIXELS)
    np.save(tmp_path / "pixels.npy", PIXELS)
    code = """if True:
        import json, sys
        sys.modules["trajkern"] = None
        import numpy, onnxruntime
        pixels = numpy.load("pixels.npy")
        (scores,) = onnxruntime.InferenceSession("scorer.onnx").run(["score"], {"images": pixels})
        import torch
        again = torch.export.load("scorer.pt2").module()(torch.from_numpy(pixels))["score"]
        print(json.dumps([scores.tolist(), again.tolist()]))
    """
    scores = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert_close(torch.tensor(scores), scorer(PIXELS).score.expand(2, -1), TOLERANCE)


def test_a_fitted_head_names_its_classes_in_the_file(tmp_path):
    scorer = Scorer(TinyNet(0), "msp").fit(batches(300, names=["yew", "oak", "elm"]))
    scorer.export_onnx(PIXELS, path := tmp_path / "scorer.onnx")
    names = json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["classes"])
    assert [names[column] for column in run_onnx(path, PIXELS)["label"]] == scorer(PIXELS).label.tolist()


def test_a_transformer(tmp_path):
    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32, depth=3)
    pixels = torch.randn(210, 3, 32, 32)
    scorer = Scorer(model, "msp+trajectory").fit([(pixels[10:], torch.arange(200) % 3)])
    scorer.export_onnx(pixels, tmp_path / "scorer.onnx")
    assert_same(lambda part: run_onnx(tmp_path / "scorer.onnx", part), scorer, pixels[:10])


@pytest.mark.parametrize("name", ["odin", "adascale", "odin+trajectory"])
def test_a_detector_that_takes_gradients_says_that_it_cannot_be_exported(name):
    with pytest.raises(NotFittedError):
        Scorer(TinyNet(), name).export(PIXELS)
    with pytest.raises(ExportError, match="takes the model's gradient"):
        Scorer(TinyNet(), name).fit(batches(100)).export(PIXELS)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 100])
def test_the_traced_search_is_searchsorted(size, monkeypatch):
    random = torch.Generator().manual_seed(size)
    ascending, values = torch.randint(9, (2, size), generator=random).sort().values, torch.arange(-1, 11).repeat(2, 1)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.equal(count_at_most(ascending, values), torch.searchsorted(ascending, values, right=True))


def test_a_torch_that_is_too_old_for_onnx_is_named(tmp_path, monkeypatch):
    scorer = Scorer(TinyNet(), "msp").fit(batches(100))
    program = scorer.export(PIXELS)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with pytest.raises(ExportError, match=r"needs torch 2\.8"):
        trajkern.scorer.export.export_onnx(program, scorer._state, tmp_path / "scorer.onnx")


def test_folded_roots_and_their_linear_surprise(tmp_path):
    random = torch.Generator().manual_seed(0)
    routes, first, second, x = (torch.randn(s, generator=random) for s in [(2, 13), (5, 3), (5, 5), (6, 25)])
    op = LinearSurprise(routes, [first, second], torch.ones(10))

    class Terms(torch.nn.Module):
        def __init__(self, op):
            super().__init__()
            self.op = op

        def forward(self, images):
            return self.op(fold_roots(images.split([3, 10, 12], 1), 5), (images[:, 0] > 0).long())

    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Terms(exportable(op)), (x[:2],), dynamic_shapes=shapes, strict=False)
    torch.onnx.export(program, dynamo=True, verbose=False).save(tmp_path / "terms.onnx")
    x[1], x[2], x[3, -1] = 0, 3e38 * x[2].clamp(-1, 1), torch.nan
    for terms in (program.module()(x), *run_onnx(tmp_path / "terms.onnx", x).values()):
        torch.testing.assert_close(terms, Terms(op)(x), equal_nan=True)
