"""The study's detectors against short float64 formulas, at other sizes and settings than OpenOOD's reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from synthetic_paths import assert_close, classified, create, head, mapped
from torch.nn.functional import cross_entropy, normalize

from trajkern import Activations
from trajkern.models.readings import AdaScalePerturbation, GramSums, MeanActivation

pytestmark = pytest.mark.filterwarnings("ignore::trajkern.errors.SmallDataWarning")


class Formulas:
    def __init__(self, train, val, test, weight, bias):
        self.train, self.val, test = (mapped(acts, torch.Tensor.double) for acts in (train, val, test))
        self.h, self.z, self.p = test.features, test.logits, test.logits.softmax(1)
        self.weight, self.bias, self.winner = weight.double(), bias.double(), test.logits.argmax(1)
        self.centred = self.h - self.train.features.mean(0)

    def energy(self, features):
        return (features @ self.weight.T + self.bias).logsumexp(1)

    def ebo(self, temperature):
        return temperature * (self.z / temperature).logsumexp(1)

    def tempscale(self):
        def loss(log):
            return cross_entropy(self.val.logits / np.exp(log), self.val.labels).item()

        return (self.z / np.exp(minimize_scalar(loss, bounds=(-4, 6), options={"xatol": 1e-8}).x)).softmax(1).amax(1)

    def klm(self):
        predicted = self.val.logits.argmax(1)
        templates = torch.stack([self.val.logits.softmax(1)[predicted == k].mean(0) for k in predicted.unique()])
        return -(self.p[:, None] * (self.p[:, None] / templates).log()).sum(2).amin(1)

    def gen(self, gamma, top_m):
        q = self.p.sort(descending=True).values[:, :top_m]
        return -((q * (1 - q)) ** gamma).sum(1)

    def she(self):
        right = self.train.labels.where(self.train.labels == self.train.logits.argmax(1), -1)
        return torch.stack(
            [h @ self.train.features[right == c].mean(0) for h, c in zip(self.h, self.winner, strict=True)]
        )

    def vim(self, dim):
        origin = -self.weight.pinverse() @ self.bias
        rest = torch.linalg.svd(self.train.features - origin).Vh[dim:].T
        alpha = self.train.logits.amax(1).mean() / ((self.train.features - origin) @ rest).norm(dim=1).mean()
        return self.z.logsumexp(1) - alpha * ((self.h - origin) @ rest).norm(dim=1)

    def react(self, percentile):
        return self.energy(self.h.clamp_max(self.val.features.quantile(percentile / 100)))

    def top(self, percentile):
        k = self.h.shape[1] - round(self.h.shape[1] * percentile / 100)
        mask = torch.zeros_like(self.h).scatter(1, self.h.argsort(dim=1, descending=True, stable=True)[:, :k], 1)
        total = self.h.sum(1, keepdim=True)
        return mask, total / k, (total / (mask * self.h).sum(1, keepdim=True)).exp()

    def ash(self, percentile, variant):
        mask, level, scale = self.top(percentile)
        return self.energy(mask * {"b": level, "p": self.h, "s": self.h * scale}[variant])

    def scale(self, percentile):
        return self.energy(self.h * self.top(percentile)[2])

    def dice(self, percentile):
        contributions = self.weight * self.train.features.mean(0)
        sparse = self.weight * (contributions > contributions.quantile(percentile / 100))
        return (self.h @ sparse.T + self.bias).logsumexp(1)

    def nnguide(self, k, fraction):
        bank = self.train.logits.logsumexp(1, keepdim=True) * normalize(self.train.features)
        return self.z.logsumexp(1) * (normalize(self.h) @ bank.T).topk(k).values.mean(1)

    def fdbd(self):
        gaps = (self.z.amax(1, keepdim=True) - self.z) / (self.weight[self.winner, None] - self.weight).norm(dim=2)
        return gaps.nansum(1) / self.centred.norm(dim=1)

    def nci(self, alpha):
        return (self.weight[self.winner] * normalize(self.centred)).sum(1) + alpha * self.h.abs().sum(1)

    def gradnorm(self, temperature):
        def loss(weight, h):
            return -((weight @ h + self.bias) / temperature).log_softmax(0).sum()

        return torch.stack([torch.func.grad(loss)(self.weight, h).abs().sum() for h in self.h])


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(24, 90), st.integers(2, 7), st.floats(5, 95), st.floats(0.1, 20), st.integers(1, 20))
def test_any_size_and_setting(width, classes, percentile, temperature, count):
    train, val = (classified(rows, count + rows, widths=(4, width), classes=classes) for rows in (200, 90))
    val.labels[0] = 1 - val.labels[0].clamp_max(1)
    test = Activations.concatenate(classified(9, count, widths=(4, width), classes=classes, ood=o) for o in (0, 1))
    formulas = Formulas(train, val, test, *head(width, classes))
    cases = [
        *((name, {}) for name in ("tempscale", "klm", "she", "fdbd")),
        *((name, {"temperature": temperature}) for name in ("ebo", "gradnorm")),
        *((name, {"percentile": percentile}) for name in ("react", "scale", "dice")),
        *(("ash", {"percentile": percentile, "variant": variant}) for variant in "bps"),
        ("gen", {"gamma": temperature / 2, "top_m": count}),
        ("vim", {"dim": count}),
        ("nnguide", {"k": count, "fraction": 1}),
        ("nci", {"alpha": temperature / 100}),
    ]
    for name, chosen in cases:
        scores = create(name, **chosen).fit(train, val, head(width, classes)).score(test)
        assert_close(scores, getattr(formulas, name)(**chosen))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 3), (1e8, 3), (1e-8, 3)])
def test_gram_sums_at_orders_that_overflow_float32(scale, offset):
    maps = scale * (offset + torch.randn(3, 7, 30, generator=torch.Generator().manual_seed(0)))
    maps[:, 2] *= 1e-6
    maps[1], maps[:, 4] = 0, 0
    powers = [maps.double() ** order for order in range(1, 11)]
    sums = [(power @ power.mT).sum(2) for power in powers]
    expected = torch.cat([t.sign() * t.abs() ** (1 / order) for order, t in enumerate(sums, 1)], 1)
    torch.testing.assert_close(GramSums(10).reduce(maps).double(), expected, rtol=2e-4, atol=0)


def test_ats():
    def levels(acts):
        return torch.stack([state.double().relu().mean(1) for state in acts.states], 1)

    def with_levels(acts):
        reading = MeanActivation()
        return acts.replace(readings={reading.key: [reading.reduce(s.view(len(s), 2, -1)) for s in acts.states]})

    train, test = classified(200, 0), Activations.concatenate([classified(20, 1), classified(20, 2, ood=True)])
    share = (levels(train) <= levels(test)[:, None]).double().mean(1)
    temperature = -2 * (2 * share.minimum(1 - share)).clamp_min(1 / 201).log().sum(1)
    assert_close(create("ats").fit(with_levels(train)).score(with_levels(test)), test.logits.amax(1) / temperature)


@pytest.mark.parametrize(("variant", "percentiles"), [("a", (75, 85)), ("A", (60, 99)), ("l", (65, 90))])
def test_adascale(variant, percentiles):
    (weight, bias), key = head(250), AdaScalePerturbation().key
    train, val, test = (classified(60, seed, widths=(4, 250)) for seed in range(3))
    val, test = (acts.replace(readings={key: [acts.features + 0.1 * train.features - 0.1]}) for acts in (val, test))

    def shifts(acts):
        h, moved = acts.features.double(), acts.readings[key][0].double()
        return moved.relu().gather(1, h.topk(12).indices).sum(1) + 10 * (h - moved).abs().gather(
            1, h.topk(2).indices
        ).sum(1)

    expected = []
    for h, shift in zip(test.features.double(), shifts(test), strict=True):
        q = percentiles[0] + (1 - (shifts(val) <= shift).double().mean().item()) * (percentiles[1] - percentiles[0])
        r, z = h.sum() / h.topk(250 - round(250 * q / 100)).values.sum(), weight.double() @ h
        expected.append((r**2 * (z + bias) if variant == "l" else r.exp() * z + bias).logsumexp(0))
    detector = create("adascale", variant=variant, percentiles=percentiles).fit(train, val, (weight, bias))
    assert_close(detector.score(test), torch.stack(expected))
