"""ODIN and AdaSCALE, which run passes of their own, and the readings that are taken in hooks."""

import pytest
import torch
from tiny_net import TinyNet, batches, images, outliers
from torch.nn.functional import cross_entropy, linear

import trajkern
from trajkern import Scorer
from trajkern.errors import MissingInputError
from trajkern.models.readings import AdaScalePerturbation, GramSums, MeanActivation
from trajkern.pipeline.record import Recording

PIXELS = images(30, seed=1)[0]
NAMES = ["odin", "adascale"]


def features(model, pixels):
    return model.blocks(model.stem(pixels)).mean((2, 3))


@pytest.mark.parametrize("outputs", [0, 5])
def test_odin_follows_the_head_that_the_scorer_fitted(outputs):
    model = TinyNet(outputs)
    scorer = Scorer(model, "odin", temperature=2, epsilon=0.05).fit(batches(200, names=[3, 7, 42]))
    head, pixels = scorer._state.head.fitted, PIXELS.clone().requires_grad_()
    logits = linear(features(model, pixels), *head).double()
    (gradient,) = torch.autograd.grad(cross_entropy(logits / 2, logits.argmax(1)), pixels)
    moved = PIXELS - 0.05 * gradient.sign() / torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    out = scorer(PIXELS)
    torch.testing.assert_close(out.score.float(), (linear(features(model, moved), *head) / 2).softmax(1).amax(1))
    torch.testing.assert_close(out.logits, logits.float())


def test_adascales_step():
    model, pixels = TinyNet(), PIXELS.clone().requires_grad_()
    gradient = torch.autograd.grad(model(pixels).amax(1).sum(), pixels)[0].flatten(1)
    trivial = gradient.abs() <= gradient.abs().kthvalue(5, keepdim=True).values
    expected = features(model, PIXELS + (0.5 * gradient.sign() * trivial).view_as(PIXELS))
    acts = trajkern.extract(model, [PIXELS], readings=[AdaScalePerturbation()])
    torch.testing.assert_close(acts.readings[AdaScalePerturbation().key], [expected])


@pytest.mark.parametrize("name", NAMES)
def test_two_passes_that_leave_nothing_on_the_model(name):
    model, passes = TinyNet().train(), []
    model.stem.weight.requires_grad_(False)
    scorer = Scorer(model, name).fit(batches(200))
    expected = scorer(PIXELS).score
    model.register_forward_hook(lambda *_: passes.append(1))
    with torch.inference_mode():
        out = scorer(PIXELS.clone())
    assert torch.equal(out.score, expected)
    assert len(passes) == 2
    assert model.training
    assert not out.logits.requires_grad
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [parameter.requires_grad for parameter in model.stem.parameters()] == [False, True]


@pytest.mark.parametrize("name", [*NAMES, "odin+trajectory"])
def test_calibration_scores_are_those_of_the_same_images(name):
    """Whatever their sizes, and after their wait on disk."""
    val = [*batches(20, seed=5), (outliers(3)[:, :, :4], torch.zeros(3).long())]
    scorer = Scorer(TinyNet(), name).fit(batches(150), val)
    expected = torch.cat([scorer(batch).score for batch in val]).sort().values
    torch.testing.assert_close(scorer._state.calibration.scores, expected, rtol=1e-4, atol=1e-4)


def test_only_held_out_images_are_kept_and_perturbed(monkeypatch):
    model, rows, kept = TinyNet(), [], []
    model.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    monkeypatch.setattr(Recording, "close", lambda self: kept.append(len(self._slots)))
    scorer = Scorer(model, "odin").fit(batches(500))
    assert kept == [scorer.calibration_size] == [100]
    assert 700 <= sum(rows) < 710


def test_a_broken_image_and_an_empty_batch():
    scorer, pixels = Scorer(TinyNet(), "odin").fit(batches(200)), PIXELS.clone()
    pixels[3, 0, 0, 0] = torch.nan
    assert torch.equal(scorer(pixels).score, scorer(PIXELS).score.index_fill(0, torch.tensor(3), -torch.inf))
    assert scorer(PIXELS[:0]).score.shape == (0,)


def test_what_is_missing_is_named():
    readings = trajkern.create_detector("odin").readings
    with pytest.raises(MissingInputError, match="no head: pass head="):
        trajkern.extract(TinyNet(0), [PIXELS], readings=readings)
    model = TinyNet()
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(RuntimeError, match="need a gradient"):
        trajkern.extract(model, [PIXELS], readings=readings)
    with pytest.raises(ValueError, match="std has 2 values, but the inputs have 3"):
        trajkern.extract(TinyNet(), [PIXELS], readings=trajkern.create_detector("odin", std=[1, 2]).readings)
    with pytest.raises(TypeError, match="readings must come from"):
        trajkern.extract(TinyNet(), [PIXELS], readings=["gram"])


@pytest.mark.parametrize(
    ("name", "as_maps"),
    [
        ("test_resnet", lambda x: x.flatten(2)),
        ("test_vit", lambda x: x.mT),
        ("swin_tiny_patch4_window7_224", lambda x: x.flatten(1, 2).mT),
    ],
)
def test_maps_are_read_in_each_layout(name, as_maps):
    small = {"depths": (1, 1), "num_heads": (1, 1), "embed_dim": 8} if "swin" in name else {}
    model, seen = pytest.importorskip("timm").create_model(name, **small).eval(), []
    pixels = torch.randn(2, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
    readings = [GramSums(2), MeanActivation()]
    recorder = trajkern.models.Recorder(model, readings=readings)
    recorder(pixels)
    model.get_submodule(recorder.layers[0]).register_forward_hook(lambda _, inputs, output: seen.append(output.clone()))
    acts = recorder(pixels)
    for reading in readings:
        torch.testing.assert_close(acts.readings[reading.key][0], reading.reduce(as_maps(seen[0])))
