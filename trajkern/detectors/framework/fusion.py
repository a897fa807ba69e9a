"""Fuses the scores of two detectors, as in `NAME+trajectory`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from trajkern.core.checks import check_finite
from trajkern.detectors.framework.batch import Batch
from trajkern.detectors.framework.component import stored, uses
from trajkern.detectors.framework.detector import Detector
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.standardise import mean_and_spread, z_score

_MAX_FUSED = 32


class Fusion(Detector, kind="fusion"):
    """A fusion adds to one detector's score the part of a second one's score that the first does not predict.

    The score is z(base) + weight·(z(complement) − slope·z(base)). The z-scores and the slope are fitted on `val`.

    Args:
        base: The detector that gives the main score.
        complement: The detector that adds to it.
        weight: How much the complement counts.
    """

    needs = ("val",)

    base: Detector
    complement: Detector
    weight: float = 0.3

    first: Detector = uses(lambda self: self.base.with_settings())
    second: Detector = uses(lambda self: self.complement.with_settings())
    first_moments: Tensor = stored()
    second_moments: Tensor = stored()
    slope: float = stored()

    @property
    def name(self) -> str:
        return f"{self.base.name}+{self.complement.name}"

    @property
    def search_space(self) -> Mapping[str, Sequence[Any]]:
        return {**self.complement.search_space, **self.base.search_space}

    def check_settings(self) -> None:
        check_finite("weight", self.weight)
        if self.base.makes_heat_maps or self.complement.makes_heat_maps:
            raise ValueError(f"{self.name} cannot be fused, because a heat map's mask is calibrated on its own score")
        if self.base.reads_after_fit or self.complement.reads_after_fit:
            raise ValueError(f"{self.name} cannot be fused, because one of them can score only after its fit has ended")
        if (count := self.name.count("+") + 1) > _MAX_FUSED:
            raise ValueError(f"a fusion of {count} detectors is over the limit of {_MAX_FUSED}")

    def setting_names(self) -> set[str]:
        return {"weight"} | self.base.setting_names() | self.complement.setting_names()

    def setting(self, name: str) -> Any:
        if name == "weight":
            return self.weight
        return (self.base if name in self.base.setting_names() else self.complement).setting(name)

    @property
    def changed_settings(self) -> dict[str, Any]:
        own = {name: value for name, value in super().changed_settings.items() if name == "weight"}
        return self.complement.changed_settings | self.base.changed_settings | own

    def replaced(self, changes: dict[str, Any]) -> "Fusion":
        def changed(detector: Detector) -> Detector:
            # The constructor copies it. A second copy here would double the time with each `+`.
            own = {name: changes[name] for name in changes if name in detector.setting_names()}
            return detector.replaced(own) if own else detector

        weight = changes.get("weight", self.weight)
        return type(self)(base=changed(self.base), complement=changed(self.complement), weight=weight)

    def finish(self, fitting: Fitting) -> None:
        self.first_moments = mean_and_spread(fitting.val[self.first])
        self.second_moments = mean_and_spread(fitting.val[self.second])
        first, second = self._standardised(fitting.val)
        self.slope = float((first * second).mean())  # least squares, as both have mean 0 and variance 1

    def evaluate(self, batch: Batch) -> Tensor:
        first, second = self._standardised(batch)
        return (first + self.weight * (second - self.slope * first)).float()

    def _standardised(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return z_score(batch[self.first], self.first_moments), z_score(batch[self.second], self.second_moments)
