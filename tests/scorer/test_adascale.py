"""AdaSCALE from pixels to scores, on a network that is wide enough for it to adapt, and where it cannot."""

import warnings

import pytest
import torch
from synthetic_paths import assert_close
from tiny_net import TinyNet, batches, images, outliers, wide_net

from trajkern import Scorer
from trajkern.errors import UnsuitableDataWarning

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")

PIXELS = torch.cat([images(30, seed=1)[0], outliers(10) / 3])


def fitted(net, name, **settings):
    return Scorer(net, name, fit_head=False, **settings).fit(batches(90), batches(120, seed=2), progress=False)


def features_and_shifts(net, pixels):
    """In float64: 5% of the 108 pixel values are 5, and 5% and 1% of the 200 features are 10 and 2."""

    def features(pixels):
        return net.blocks(net.stem(pixels)).mean((2, 3))

    pixels = pixels.double().requires_grad_()
    gradient = torch.autograd.grad(net(pixels).amax(1).sum(), pixels)[0].flatten(1)
    step = 0.5 * gradient.sign() * (gradient.abs() <= gradient.abs().kthvalue(5, keepdim=True).values)
    with torch.no_grad():
        h, moved = features(pixels), features(pixels + step.view_as(pixels))
    return h, moved.gather(1, h.topk(10).indices).sum(1) + 10 * (h - moved).abs().gather(1, h.topk(2).indices).sum(1)


def test_each_input_gets_its_own_percentile(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnsuitableDataWarning)
        scorer = fitted(wide_net(), "adascale", percentiles=(60, 95))
    net, usual = wide_net().double().requires_grad_(False), scorer.detector.shift.val_shifts
    # Some of val sets the detector's reference, and the rest calibrates.
    assert (
        torch.cdist(usual.double()[:, None], features_and_shifts(net, images(120, 2)[0])[1][:, None]).amin(1).max()
        < 1e-3
    )
    h, shifts = features_and_shifts(net, PIXELS)
    percentiles = 95 - 35 * (usual <= shifts[:, None]).double().mean(1)
    kept = 200 - (2 * percentiles).round().long()
    ratios = torch.stack([row.sum() / row.topk(count).values.sum() for row, count in zip(h, kept, strict=True)])
    scores = scorer(PIXELS).score
    assert len(kept.unique()) > 10
    torch.testing.assert_close(scores.double(), net.head(h * ratios.exp()[:, None]).logsumexp(1), rtol=1e-4, atol=0)
    for percentile in (60, 75, 95):
        assert scores.isclose(fitted(wide_net(), "scale", percentile=percentile)(PIXELS).score).float().mean() < 0.5
    scorer.save(tmp_path / "scorer")
    assert torch.equal(Scorer.load(tmp_path / "scorer", wide_net())(PIXELS).score, scores)


def test_on_few_features_it_says_that_it_is_scale():
    with pytest.warns(UnsuitableDataWarning, match="cannot adapt on 12 features"):
        scorer = fitted(TinyNet(), "adascale")
    assert "cannot adapt" in str(scorer)
    assert_close(scorer(PIXELS).score, fitted(TinyNet(), "scale", percentile=75)(PIXELS).score, 1e-6)


def test_on_sparse_features_it_says_where_it_is_scale():
    net = wide_net()
    net.blocks[2].shortcut.bias.data[40:] = -100
    with pytest.warns(UnsuitableDataWarning, match=r"cannot adapt at percentiles up to 8\d"):
        scorer = fitted(net, "adascale", percentiles=(60, 80))
    assert_close(scorer(PIXELS).score, fitted(net, "scale", percentile=65)(PIXELS).score, 1e-6)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnsuitableDataWarning)
        fitted(net, "adascale", percentiles=(60, 95))
