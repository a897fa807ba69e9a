"""Defines the recipe of `default`, whose statistics can all be added up."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_finite
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.framework.batch import Layout, rejecting_bad_rows
from trajkern.detectors.framework.standardise import mean_and_spread, z_score
from trajkern.detectors.methods.default import GatedShortfall
from trajkern.detectors.statistics.bank import FeatureBank, RawFeatureBank
from trajkern.detectors.statistics.class_distances import ClassContrasts, ClassDistances
from trajkern.detectors.statistics.columns import Magnitudes
from trajkern.detectors.statistics.confidence import HeadDoubt
from trajkern.detectors.statistics.linear_transitions import LinearTransitions
from trajkern.detectors.statistics.routes import optional_transitions
from trajkern.ops import fused

Standardise = Callable[[str, Tensor], Tensor]

_MLP_SETTINGS = ("hidden", "epochs")
_FEWEST_FOR_DIRECTIONS = 32
"""Narrower features keep their length, as their direction says too little."""
_FARTHER = 5
"""A neighbour's distance is compared with that of the one whose rank is this many times higher."""
_RADIUS_QUANTILE, _FEWEST_FOR_RADIUS = 0.99, 200
"""One stray among the held-out rows would set their maximum, and then no search would stop early."""
_LEAST_RADIUS = 1e-6
_LOWEST = -4.0
"""No signal counts as more ordinary than this, so that huge logits, say, cannot outweigh a huge distance."""
_MAGNITUDE_GATE = 3.0
_LEAST_MAGNITUDE_SPREAD = 0.05
"""Vectors that come at one length differ only by rounding, which must not look like a change."""

_SHORTFALL_WEIGHT = 1.25
_RATIO_WEIGHT = 5.0
"""The ratio of two neighbours' distances is not standardised, so it counts only where rows have close neighbours."""
_NARROW_WEIGHT = 4.0
_ANGLE_WEIGHT, _GATE_SLOPE = 0.75, 0.8
_DOUBT_WEIGHT, _TRAINED_ANGLE_WEIGHT, _TRAINED_GATE_SLOPE = 6.0, 8.0, 0.6
"""These apply where the model's own head predicts the labels. Training has then aligned each class with an axis."""


class _Measures(NamedTuple):
    """These are what the score combines, with a row for each input. What the fitted data lacked is None."""

    features: Tensor
    distance: Tensor
    classes: Tensor
    near: Tensor
    farther: Tensor | None
    offsets: Any
    projected: Any
    logits: Tensor | None
    terms: Tensor | None


@register("default")
class GatedRidge(Detector, kind="gated-ridge"):
    """Scores the features' distances, the head's confidence and the path's surprise, as far as the data has them.

    Nothing is trained by gradient descent. docs/methods/default.md has the formula.

    Args:
        k: The neighbour whose distance counts. None means 1, or 5 for features of fewer than 32 columns.
        gate: The standardised surprise below which it adds nothing.
        width: The most columns that a block's state keeps.
        hidden: A value selects `gated-shortfall` instead, whose MLP has this many hidden units.
        epochs: A value selects `gated-shortfall` instead, whose MLP is trained for this many passes.
    """

    needs = ("val",)
    _rejects_bad_rows = True

    k: int | None = None
    gate: float = 1.0
    width: int = 256
    hidden: int | None = None
    epochs: int | None = None

    distances: ClassDistances = uses(lambda _: ClassDistances(unit=True))
    contrasts: Any = uses(lambda _: ClassContrasts())
    bank: FeatureBank = uses(lambda _: FeatureBank())
    magnitudes: Magnitudes = uses(lambda _: Magnitudes())
    doubt: HeadDoubt = uses(lambda _: HeadDoubt())
    transitions: Component = uses(lambda self: LinearTransitions(width=self.width))
    neighbours: list[int] = stored()
    weights: Tensor = stored()
    moments: dict[str, Tensor] = stored()
    """This holds the mean and the spread, on held-out rows, of each quantity that is standardised."""
    radius: float | None = stored(default=None)
    """The ratio reads no neighbour's distance beyond this, so the search can stop there. Earlier files have none."""

    @property
    def name(self) -> str:
        return "default"

    @property
    def neighbour(self) -> int:
        """Returns the rank of the neighbour whose distance counts, as `knn` and the MLP's recipes do."""
        return self.neighbours[0]

    def check_settings(self) -> None:
        check_finite("gate", self.gate)
        check_count("k", self.k, allow_none=True)
        if self.hidden is not None or self.epochs is not None:
            raise ValueError("only an MLP has hidden and epochs: give them to create_detector, or to with_settings")

    def replaced(self, changes: dict[str, Any]) -> Any:
        if any(changes.get(name) is not None for name in _MLP_SETTINGS):
            return GatedShortfall(**{k: value for k, value in (self.settings | changes).items() if value is not None})
        return super().replaced(changes)

    def adapt(self, first: Activations) -> None:
        if first.features is not None and first.features.shape[1] < _FEWEST_FOR_DIRECTIONS:
            path = LinearTransitions(width=self.width, unit=False)
            # Nothing reads `contrasts` then, so it only has to name something that costs no more.
            vars(self).update(distances=path.classes, contrasts=path.classes, bank=RawFeatureBank(), transitions=path)
        vars(self).update(transitions=optional_transitions(self.transitions, first))

    def finish(self, fitting: Fitting) -> None:
        near = self.bank.neighbour(self.k, default=1 if self.distances.unit else min(_FARTHER, len(self.bank.op)))
        self.neighbours, weights = [near], [1.0, 1.0]
        if self.distances.unit and fitting.class_count > 1:
            self.neighbours.append(min(_FARTHER * near, len(self.bank.op)))
            weights += [_SHORTFALL_WEIGHT, _TRAINED_ANGLE_WEIGHT if self.doubt.logit_count else _ANGLE_WEIGHT]
        self.weights = torch.tensor(weights, dtype=torch.float32, device=fitting.device)
        self.moments, self.radius = {}, None
        self.announce(fitting.val)
        held_out = self._measure(fitting.val)
        # Beyond the radius the ratio is 1, its highest value. A lone distance could not be clipped without hiding an
        # input that only the bank can tell, such as one in the hole of a ring.
        if held_out.farther is not None and len(held_out.farther) >= _FEWEST_FOR_RADIUS:
            self.radius = max(float(held_out.farther.quantile(_RADIUS_QUANTILE, interpolation="higher")), _LEAST_RADIUS)
        self._score(held_out, self._fit_moments)

    def announce(self, batch: Batch) -> None:
        self.bank.announce_within(batch, self.neighbours, self.radius or math.inf)

    def evaluate(self, batch: Batch) -> Tensor:
        return self._fused_score(*self._measure(batch))[0]

    def prepare(self, layout: Layout) -> None:
        rows = {name: [self.weights.new_empty(0, width) for width in widths] for name, widths in layout.items()}
        logits = self.weights.new_empty(0, self.doubt.logit_count) if self.doubt.logit_count else None
        self.announce(batch := Batch(Activations(rows["features"][0], logits=logits, states=rows.get("states"))))
        self.evaluate(batch)

    def _standardised(self, name: str, values: Tensor) -> Tensor:
        return z_score(values, self.moments[name])

    def _fit_moments(self, name: str, values: Tensor) -> Tensor:
        self.moments[name] = mean_and_spread(values)
        if name == "magnitudes":
            self.moments[name][1].clamp_(min=_LEAST_MAGNITUDE_SPREAD)
        return self._standardised(name, values)

    def _measure(self, batch: Batch) -> _Measures:
        """Runs the ops, and leaves what only combines their results to `_score`."""
        offsets, projected, farther, radius = None, None, None, self.radius or math.inf
        if isinstance(self.contrasts, ClassContrasts):
            offsets = self.contrasts.offsets(batch)  # first, as it also makes the unit features
            if len(self.neighbours) > 1:
                projected = self.contrasts.projected(batch)
                farther = self.bank.kth_distance(batch, self.neighbours[1], radius)
        near, terms = self.bank.kth_distance(batch, self.neighbour, radius), batch[self.transitions]
        return _Measures(
            batch.features,
            batch[self.distances].distance,
            batch[self.distances].classes,
            near,
            farther,
            offsets,
            projected,
            self.doubt.logits_in(batch),
            terms if terms.shape[1] else None,
        )

    @fused
    def _fused_score(self, *measures: Any) -> tuple[Tensor]:
        given = _Measures(*measures)
        # A bad state has already made its surprise NaN.
        return (rejecting_bad_rows(self._score(given, self._standardised).float(), [given.features]),)

    def _score(self, given: _Measures, z: Standardise) -> Tensor:
        """Computes the score, with `z(name, values)` standardising each column of its values."""
        total = self._unusual_features(given, z)
        if given.logits is not None:
            total = total + _DOUBT_WEIGHT * z("doubt", self.doubt.of(given.logits)).clamp_min(_LOWEST)
        # A narrow vector's log length has a long tail towards 0, and its distances already count the length.
        magnitudes = z("magnitudes", self.magnitudes.of(given.features)).abs()
        magnitude = magnitudes.amax(1) if self.distances.unit else magnitudes[:, 0]
        score = (_MAGNITUDE_GATE - magnitude).clamp_max(0) - z("total", total)
        if given.terms is None:
            return score
        path = z("path", z("transitions", given.terms.clamp_min(1e-12).log()).mean(1))
        slope = _TRAINED_GATE_SLOPE if self.doubt.logit_count else _GATE_SLOPE
        return score - slope * (path - self.gate).clamp_min(0)

    def _unusual_features(self, given: _Measures, z: Standardise) -> Tensor:
        def weighted(*signals: Tensor) -> Tensor:
            return (z("signals", torch.stack(signals, 1)).clamp_min(_LOWEST) * self.weights).sum(1)

        if not self.distances.unit:
            return _NARROW_WEIGHT * z("signals", torch.stack([given.distance, given.near], 1).sqrt()).logsumexp(1)
        if given.farther is None:
            return weighted(given.distance, given.near)
        contrasts = self.contrasts.of(given.offsets, given.projected, given.distance, given.classes)
        near, farther = (x.clamp_max(self.radius) if self.radius else x for x in (given.near, given.farther))
        return weighted(given.distance, *contrasts) + _RATIO_WEIGHT * near / farther.clamp_min(1e-8)
