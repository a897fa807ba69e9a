"""The detectors that read the running model, beside pytorch-ood's on every sample."""

import pytest
import torch
from synthetic_paths import assert_close, classified
from tiny_net import TinyNet, images, outliers, with_dropout
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trajkern
from trajkern.models import dropout

peer = pytest.importorskip("pytorch_ood.detector")

from trajkern.integrations.pytorch_ood import PytorchOodDetector  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

PIXELS = torch.cat([images(12, seed=1)[0], outliers(4)])
TRAIN = DataLoader(TensorDataset(*images(150)), 50)


def ours(model, name, **settings):
    return PytorchOodDetector(model, name, fit_head=False, **settings)


def pooled(model):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), model.head)


@pytest.mark.parametrize("side", [3, 6], ids=["more channels", "more positions"])
def test_rankfeat(side):
    model, pixels = TinyNet(), PIXELS[:, :, :side, :side]
    with torch.no_grad():
        model.head.bias.zero_()  # it would outweigh what the removal leaves
        model.head.weight.mul_(100)
    theirs = peer.RankFeat(nn.Sequential(model.stem, model.blocks), pooled(model))
    assert_close(ours(model, "rankfeat")(pixels), theirs(pixels))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("parameters", ["all", "head"])
def test_grad_uncertainty(parameters, frozen):
    theirs = peer.GradUncertainty(TinyNet(), lambda name: parameters == "all" or name.startswith("head"))
    model = TinyNet().requires_grad_(not frozen)
    assert_close(ours(model, "grad-uncertainty", parameters=parameters)(PIXELS), theirs(PIXELS))
    assert all(weight.grad is None and weight.requires_grad != frozen for weight in model.parameters())


def test_nac():
    model = TinyNet()
    theirs = peer.NACUE(model, list(model.blocks), m_bins=30, alpha=300, o_star=80).fit(TRAIN)
    detector = ours(model, "nac", bins=30, steepness=300, full_count=80, finest="tails").fit(TRAIN, TRAIN)
    assert_close(detector(PIXELS), theirs(PIXELS))


def test_mds_odin():
    model, std = TinyNet(0), [0.2, 0.3, 0.4]
    theirs = peer.MahalanobisODIN(model, 0.01, std).fit(TRAIN)
    scores = ours(model, "mds-odin", epsilon=0.01, std=std).fit(TRAIN)(PIXELS)
    torch.testing.assert_close(scores, 2 * 150 * theirs(PIXELS), rtol=3e-3, atol=0)  # it inverts in float32
    assert (scores < 0.9 * ours(model, "mds").fit(TRAIN)(PIXELS)).any()


@pytest.mark.parametrize("mode", ["var", "mean"])
@pytest.mark.parametrize("inner", [False, True], ids=["before the head", "in the blocks too"])
def test_mcd_given_the_same_masks(mode, inner, monkeypatch):
    model, drawn, draw = with_dropout(inner), {}, dropout._Masks.draw

    def noting(self, call, *arguments):
        return drawn.setdefault((self._seed, call), draw(self, call, *arguments))

    monkeypatch.setattr(dropout._Masks, "draw", noting)
    scores = ours(model, "mcd", samples=40, mode=mode)(PIXELS)
    layers = [module for module in model.modules() if isinstance(module, nn.Dropout | nn.Dropout2d)]
    for number, layer in enumerate(layers):
        masks = iter(torch.cat([mask for (_, call), mask in drawn.items() if call == number]))
        layer.forward = lambda x, masks=masks: x * next(masks)
    assert_close(scores, peer.MCD(model, 40, mode)(PIXELS))


def test_mcd_draws_its_masks_as_torch_does():
    model = with_dropout(inner=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = peer.MCD(model, 500)(PIXELS[:3])
    torch.testing.assert_close(ours(model, "mcd", samples=500)(PIXELS[:3]), theirs, rtol=0.25, atol=0)


def test_gmm_with_classes_both_smaller_and_larger_than_the_width():
    train, test = (classified(300, seed, widths=(4, 30)) for seed in range(2))
    train = train.replace(labels=torch.bucketize(torch.arange(300), torch.tensor([0, 9, 38, 68])))
    theirs = peer.GMM(None).fit_features(train.features, train.labels)
    detector = trajkern.create_detector("gmm").fit(train)
    for acts in (train, test):
        torch.testing.assert_close(detector.score(acts), -theirs.predict_features(acts.features), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("share", [0, 0.3])
def test_openmax_with_a_cosine_distance_and_a_class_that_train_lacks(share):
    train, test = (classified(200, seed, widths=(4, 60), classes=6) for seed in range(2))
    train = train[train.labels != 2]
    theirs = peer.OpenMax(None, 10, 3, share).fit_logits(train.logits.double(), train.labels)
    detector = trajkern.create_detector("openmax", tail_size=10, top_m=3, euclidean_share=share).fit(train)
    assert_close(detector.score(test), -theirs.predict_logits(test.logits.double()), 1e-3)
