"""Activations of a made-up residual network, and shorthands for the tests."""

import torch

import trajkern
from trajkern import Activations
from trajkern.models.readings import MapReading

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


def head(width=20, classes=CLASSES):
    """Each class has its own share of the features."""
    random = torch.Generator().manual_seed(0)
    own = (torch.arange(width) % classes == torch.arange(classes)[:, None]).float()
    return (own + 0.1 * torch.randn(classes, width, generator=random)) * 5 / width, torch.rand(
        classes, generator=random
    )


def classified(count, seed, *, widths=(12, 12, 20), classes=CLASSES, ood=False):
    """`sample`, with features as after a ReLU and the logits of `head`. OOD features are weak and favour no class."""
    random, width = torch.Generator().manual_seed(1000 + seed), widths[-1]
    labels = torch.arange(count) % classes
    signal = 0.3 if ood else 3.0 * (torch.arange(width) % classes == labels[:, None])
    features = (signal + torch.randn(count, width, generator=random)).relu()
    labels[::29] = labels[::29].roll(1)  # so that some rows are misclassified
    states = sample(count, seed, widths=widths, ood=ood).states
    return Activations(features, torch.nn.functional.linear(features, *head(width, classes)), states, labels)


def with_readings(acts, readings):
    """Stand-ins: a state is a map of two positions, and a perturbation changes little."""
    return acts.replace(readings={reading.key: _stand_in(acts, reading) for reading in readings})


def _stand_in(acts, reading):
    if isinstance(reading, MapReading):
        return [reading.reduce(state.unflatten(1, (-1, 2))) for state in acts.states]
    if reading.name == "neuron-states":
        return [acts.logits / 100, acts.logits.amax(1, keepdim=True) / 100]
    if reading.name == "weight-gradient":
        return [acts.logits.var(1, keepdim=True)]
    return [getattr(acts, reading.keeps) * (1.01 + getattr(reading, "epsilon", 0))]


def mapped(acts, function):
    """`acts` with `function` applied to every floating-point field."""
    states = list(map(function, acts.states))
    readings = {key: list(map(function, parts)) for key, parts in acts.readings.items()}
    return Activations(function(acts.features), function(acts.logits), states, acts.labels, readings)


def pieces(acts, size):
    return (acts[start : start + size] for start in range(0, len(acts), size))


def create(name, **settings):
    """The named detector, with a predictor that trains in moments, or few perturbed heads."""
    detector = trajkern.create_detector(name, **settings)
    quick = {"hidden": 32, "epochs": 3} if "epochs" in detector.setting_names() and name != "default" else {}
    quick |= {"heads": 10} if name == "weiper" else {}
    return detector.with_settings(**quick | settings)


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest score, as scores that cross zero have no relative error."""
    expected = torch.as_tensor(expected).double()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))
