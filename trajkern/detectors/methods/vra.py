"""Variational rectified activation clips each feature to a range of its own."""

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_percentile
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.io.store import ActivationStore

_SORTED_VALUES = 1 << 27
"""Each pass over the stored rows sorts as many columns as make this many values, which take 512 MiB."""


class FeaturePercentiles(Component, kind="feature-percentiles"):
    """This component finds exact percentiles of each training feature. One sort serves all that were asked for."""

    needs = ("features",)

    def start(self, fitting: Fitting) -> None:
        self._rows = ActivationStore()
        self._found: dict[float, Tensor] = {}

    def ask_for(self, *percentiles: float) -> None:
        self._found |= dict.fromkeys(percentiles, torch.empty(0))

    def update(self, batch: Batch) -> None:
        self._rows.add(Activations(batch.features.float()))

    def finish(self, fitting: Fitting) -> None:
        (width,), count = fitting.layout["features"], self._rows.rows
        step = max(1, _SORTED_VALUES // count)
        places = np.array(list(self._found)) * (count - 1) / 100
        below, parts = places.astype(np.int64), []
        for first in range(0, width, step):
            columns, row = torch.empty(min(step, width - first), count, dtype=torch.float32, device="cpu"), 0
            for chunk in self._rows:
                columns[:, row : (row := row + len(chunk))] = Batch(chunk).features[:, first : first + step].T
            (ascending := columns.numpy()).sort()  # NumPy's sort is vectorised, and torch's is not
            low, high = ascending[:, below], ascending[:, np.minimum(below + 1, count - 1)]
            parts.append(torch.from_numpy(low + (high - low) * (places - below)).float())
        self._found = {key: part.contiguous() for key, part in zip(self._found, torch.cat(parts).T, strict=True)}

    def result(self, percentile: float) -> Tensor:
        return self._found[percentile].clone()


@register("vra")
class RectifiedActivations(Detector):
    """Scores the energy after each feature is clipped to the range between two of its own training percentiles.

    Args:
        lower_percentile: Smaller values are raised to this percentile.
        upper_percentile: Larger values are lowered to this one.
    """

    grid = {"upper_percentile": (85, 90, 95, 99), "lower_percentile": (1, 5, 10, 15)}

    lower_percentile: float = 1.0
    upper_percentile: float = 99.0

    head: LinearHead = uses(lambda _: LinearHead())
    columns: FeaturePercentiles = uses(lambda _: FeaturePercentiles())
    low: Tensor = stored()
    high: Tensor = stored()

    def check_settings(self) -> None:
        check_percentile("lower_percentile", self.lower_percentile)
        check_percentile("upper_percentile", self.upper_percentile)
        if self.lower_percentile >= self.upper_percentile:
            raise ValueError(f"lower_percentile must be below upper_percentile, which is {self.upper_percentile}")

    def start(self, fitting: Fitting) -> None:
        self.columns.ask_for(self.lower_percentile, self.upper_percentile)

    def finish(self, fitting: Fitting) -> None:
        self.low = self.columns.result(self.lower_percentile).to(fitting.device)
        self.high = self.columns.result(self.upper_percentile).to(fitting.device)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(self.head(batch.features.float().clamp(self.low, self.high)))
