"""RankFeat removes the leading singular term from the last feature map."""

from torch import Tensor

from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.models.readings import RankOneRemoved, Reading

_ROUNDING = 0.02
"""A model that runs in 16 bits rounds its own mean by less than this."""


@register("rankfeat")
class RankFeat(Detector):
    """Scores the energy after the last block's map has lost its leading singular term. It has no settings."""

    condition = "it needs a model whose features are the mean of its last feature map, as a ResNet's are"

    head: LinearHead = uses(lambda _: LinearHead())

    def own_readings(self) -> tuple[Reading, ...]:
        return (RankOneRemoved(),)

    def start(self, fitting: Fitting) -> None:
        features, (rest, mean) = fitting.sample.features, self._means(fitting.sample)
        if mean.shape != features.shape or (mean - features).norm() > _ROUNDING * features.norm():
            raise MissingInputError(
                "rankfeat needs features that are the mean of the last block's map, and this model's are not. If it "
                "averages a later module's output, name that module in layers=[...]; or choose another detector"
            )
        if rest.norm() <= 1e-4 * mean.norm():
            raise MissingInputError(
                "the last block's map has one position or rank 1, so rankfeat would remove all of it: use larger inputs"
            )

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(self.head(self._means(batch)[0]))

    def _means(self, batch: Batch) -> tuple[Tensor, ...]:
        return batch.reading(RankOneRemoved())[0].chunk(2, 1)
