"""Activations of a made-up residual network, and shorthands for the tests."""

import torch

import trajkern
from trajkern import Activations

CLASSES = 4


def sample(count, seed, *, widths=(12, 12, 20), ood=False):
    """ID inputs lie around one of four means. OOD ones lie between the means, and take noisier steps."""
    network, random = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
    means = 2 * torch.randn(CLASSES, widths[0], generator=network)
    labels = torch.arange(count) % CLASSES
    state = torch.randn(count, widths[0], generator=random) + (0 if ood else means[labels])
    states = [state]
    for width in widths[1:]:
        step = torch.randn(state.shape[1], width, generator=network) / state.shape[1] ** 0.5
        state = state @ step + (1.0 if ood else 0.2) * torch.randn(count, width, generator=random)
        means = means @ step
        states.append(state)
    return Activations(state + 1, -0.2 * torch.cdist(state, means).square(), states, labels)


def mapped(acts, function):
    """`acts` with `function` applied to every floating-point field."""
    return Activations(function(acts.features), function(acts.logits), list(map(function, acts.states)), acts.labels)


def pieces(acts, size):
    return (acts[start : start + size] for start in range(0, len(acts), size))


def create(name, **settings):
    """The named detector, with a predictor that trains in moments."""
    detector = trajkern.create_detector(name, **settings)
    quick = {"hidden": 32, "epochs": 3} if "epochs" in detector.setting_names() else {}
    return detector.with_settings(**quick | settings)


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest score, as scores that cross zero have no relative error."""
    expected = torch.as_tensor(expected).double()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))
