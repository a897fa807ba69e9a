"""Estimates how large a detector will be once it is fitted, from the widths of a model and the size of the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trajkern.detectors import Detector
from trajkern.detectors.framework.graph import all_components


@dataclass(frozen=True)
class Shape:
    """Holds the sizes that a fitted detector grows with."""

    rows: int
    classes: int
    features: int
    logits: int
    states: tuple[int, ...]


def _per_class(_: Any, s: Shape) -> float:
    return s.logits * s.features


def _whitening(_: Any, s: Shape) -> float:
    return s.features**2 + 2 * s.classes * s.features


def _bank(component: Any, s: Shape) -> float:
    return getattr(component, "fraction", 1) * s.rows * s.features


_VALUES: dict[str, Callable[[Any, Shape], float]] = {
    **dict.fromkeys(("linear-head", "dice", "patterns", "cadref", "core"), _per_class),
    **dict.fromkeys(("gaussians", "class-distances", "pnml"), _whitening),
    **dict.fromkeys(("feature-bank", "raw-feature-bank", "guide-bank"), _bank),
    **dict.fromkeys(("klm", "fdbd", "ora", "logit-distances"), lambda _, s: s.logits**2),
    **dict.fromkeys(("vim", "residual", "kernel-pca"), lambda _, s: s.features**2 / 4),
    "activation-subspaces": lambda c, s: _bank(c, s) + min(s.logits, s.features) * s.features,
    "class-contrasts": lambda _, s: min(s.classes, s.features) * s.features,
    "gmm": lambda _, s: 2 * min(s.rows, s.classes * s.features) * s.features,
    "gram": lambda c, s: 2 * c.orders * s.logits * sum(s.states),
    "kernel-axes": lambda c, s: (c.size or 0) * s.features,
    "linear-transitions": lambda c, s: len(s.states) * c.width * (c.width + s.classes),
    "mds-odin": _whitening,
    "multi-mds": lambda _, s: sum(width * (width + 2 * s.classes) for width in s.states),
    "nac": lambda c, s: c.bins * sum(s.states),
    "patches": lambda c, _: c.blocks * c.width * (c.bank_size / 2 + c.width),
    "perturbed-heads": lambda c, s: c.heads * s.logits * s.features,
    "relation-bank": lambda _, s: s.rows * (s.features + s.logits),
    "shortfall": lambda _, s: 2 * s.classes * s.features,
    "transitions": lambda c, s: c.width * (sum(s.states) + len(s.states) * s.classes + 2 * c.hidden),
    "xmds": lambda c, s: sum(s.states) * s.features + _whitening(c, s),
}
"""This gives the number of four-byte values in each kind of component. The kinds that it lacks hold a few vectors."""


def estimated_bytes(detector: Detector, shape: Shape) -> int | None:
    """Returns about how much `detector` keeps in order to score, or None if part of it is the user's."""
    components = all_components([detector])
    if not all(type(each).__module__.startswith("trajkern.") for each in components):
        return None
    return round(4 * sum(_VALUES[each.kind](each, shape) for each in components if each.kind in _VALUES))
