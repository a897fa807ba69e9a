"""Defines the base class of the detectors that read whole feature maps."""

from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import warn_unsuitable
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Detector, stored
from trajkern.detectors.framework.batch import TO_READ
from trajkern.models.readings import MapReading, Reading


class MapDetector(Detector):
    """This base reads a summary of each block's feature maps, or falls back on the pooled states with a warning."""

    pooled: bool = stored()
    """This is set if the training data lacked the reading. Each pooled state then counts as a map of one pixel."""

    @property
    def reading(self) -> MapReading:
        raise NotImplementedError

    def own_readings(self) -> tuple[Reading, ...]:
        return (self.reading,)

    def requirements(self) -> set[str]:
        return {*self.needs, "states"} if getattr(self, "pooled", False) else super().requirements()

    def adapt(self, first: Activations) -> None:
        key = self.reading.key
        self.pooled = key not in first.readings
        if self.pooled and first.states is None:
            raise MissingInputError(f"train has no {key} and no states, which {self.name} needs: {TO_READ}")
        if self.pooled:
            warn_unsuitable(
                f"{self.name} is fitted on pooled states, which is not the published method. For that, {TO_READ}"
            )

    def summaries(self, batch: Batch) -> list[Tensor]:
        """Returns an (N, width) summary for each block."""
        if self.pooled:
            return [self.reading.reduce(state.float()[:, :, None]) for state in batch.states]
        return batch.reading(self.reading)
