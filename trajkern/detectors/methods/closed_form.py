"""Defines the recipe of `default`, whose statistics can all be added up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_finite
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.framework.standardise import mean_and_spread, z_score
from trajkern.detectors.methods.default import GatedShortfall
from trajkern.detectors.statistics.bank import FeatureBank, RawFeatureBank
from trajkern.detectors.statistics.class_distances import ClassContrasts, ClassDistances
from trajkern.detectors.statistics.columns import Magnitudes
from trajkern.detectors.statistics.confidence import HeadDoubt
from trajkern.detectors.statistics.linear_transitions import LinearTransitions
from trajkern.detectors.statistics.routes import optional_transitions

Standardise = Callable[[str, Tensor], Tensor]

_MLP_SETTINGS = ("hidden", "epochs")
_FEWEST_FOR_DIRECTIONS = 32
"""Narrower features keep their length, as their direction says too little."""
_FARTHER = 5
"""A neighbour's distance is compared with that of the one whose rank is this many times higher."""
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


@register("default")
class GatedRidge(Detector, kind="gated-ridge"):
    """Scores the features' distances, the head's confidence and the path's surprise, as far as the data has them.

    Nothing is trained by gradient descent. docs/default.md has the formula.

    Args:
        k: The neighbour whose distance counts. None means 1, or 5 for features of fewer than 32 columns.
        gate: The standardised surprise below which it adds nothing.
        width: The most columns that a block's state keeps.
        hidden: A value selects `gated-shortfall` instead, whose MLP has this many hidden units.
        epochs: A value selects `gated-shortfall` instead, whose MLP is trained for this many passes.
    """

    needs = ("val",)

    k: int | None = None
    gate: float = 1.0
    width: int = 256
    hidden: int | None = None
    epochs: int | None = None

    distances: ClassDistances = uses(lambda _: ClassDistances(unit=True))
    contrasts: Component = uses(lambda _: ClassContrasts())
    bank: FeatureBank = uses(lambda _: FeatureBank())
    magnitudes: Magnitudes = uses(lambda _: Magnitudes())
    doubt: HeadDoubt = uses(lambda _: HeadDoubt())
    transitions: Component = uses(lambda self: LinearTransitions(width=self.width))
    neighbours: list[int] = stored()
    weights: Tensor = stored()
    moments: dict[str, Tensor] = stored()
    """This holds the mean and the spread, on held-out rows, of each quantity that is standardised."""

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
        self.moments = {}
        self.announce(fitting.val)
        self._score(fitting.val, self._fit_moments)

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].update(self.neighbours)

    def evaluate(self, batch: Batch) -> Tensor:
        return self._score(batch, self._standardised)

    def _standardised(self, name: str, values: Tensor) -> Tensor:
        return z_score(values, self.moments[name])

    def _fit_moments(self, name: str, values: Tensor) -> Tensor:
        self.moments[name] = mean_and_spread(values)
        if name == "magnitudes":
            self.moments[name][1].clamp_(min=_LEAST_MAGNITUDE_SPREAD)
        return self._standardised(name, values)

    def _score(self, batch: Batch, z: Standardise) -> Tensor:
        """Computes the score, with `z(name, values)` standardising each column of its values."""
        total = self._unusual_features(batch, z)
        if (doubt := batch[self.doubt]) is not None:
            total = total.add(z("doubt", doubt).clamp_min_(_LOWEST), alpha=_DOUBT_WEIGHT)
        # A narrow vector's log length has a long tail towards 0, and its distances already count the length.
        magnitudes = z("magnitudes", batch[self.magnitudes]).abs_()
        magnitude = magnitudes.amax(1) if self.distances.unit else magnitudes[:, 0]
        score = (_MAGNITUDE_GATE - magnitude).clamp_max_(0) - z("total", total)
        if not (terms := batch[self.transitions]).shape[1]:
            return score
        path = z("path", z("transitions", terms.clamp_min(1e-12).log_()).mean(1))
        slope = _TRAINED_GATE_SLOPE if self.doubt.logit_count else _GATE_SLOPE
        return score.sub((path - self.gate).relu_(), alpha=slope)

    def _unusual_features(self, batch: Batch, z: Standardise) -> Tensor:
        distance = batch[self.distances].distance
        near, *farther = (self.bank.kth_distance(batch, k) for k in self.neighbours)
        if not self.distances.unit:
            return _NARROW_WEIGHT * z("signals", torch.stack([distance, near], 1).sqrt()).logsumexp(1)
        signals = torch.stack([distance, *batch[self.contrasts]] if farther else [distance, near], 1)
        total = (z("signals", signals).clamp_min(_LOWEST) * self.weights).sum(1)
        return total.addcdiv(near, farther[0].clamp_min(1e-8), value=_RATIO_WEIGHT) if farther else total
