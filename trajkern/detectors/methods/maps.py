"""What the detectors that read whole feature maps share."""

import warnings

from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError, UnsuitableDataWarning
from trajkern.detectors.framework import Batch, Detector, stored
from trajkern.detectors.framework.batch import TO_READ
from trajkern.models.readings import MapReading, Reading


class MapDetector(Detector):
    pooled: bool = stored()
    """Whether the training data came without the reading, so that each pooled state stands in as a map of one pixel."""

    @property
    def reading(self) -> MapReading:
        raise NotImplementedError

    def own_readings(self) -> tuple[Reading, ...]:
        return (self.reading,)

    def requirements(self) -> set[str]:
        return {*self.needs, "states"} if getattr(self, "pooled", False) else super().requirements()

    def adapt(self, first: Activations) -> None:
        self.pooled = self.reading.key not in first.readings
        advice = TO_READ
        if self.pooled and first.states is None:
            raise MissingInputError(f"train has no {self.reading.key} and no states, which {self.name} needs: {advice}")
        if self.pooled:
            message = f"{self.name} is fitted on pooled states, which is not the published method. For that, {advice}"
            warnings.warn(message, UnsuitableDataWarning, stacklevel=2)

    def summaries(self, batch: Batch) -> list[Tensor]:
        """An (N, width) tensor for each block."""
        if self.pooled:
            return [self.reading.reduce(state.float()[:, :, None]) for state in batch.states]
        return batch.reading(self.reading)
