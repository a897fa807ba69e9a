"""Defines the components that detectors on the last layer share."""

from functools import cached_property

from torch import Tensor

from trajkern.detectors.framework import Batch, Component, Fitting, accumulated, stored
from trajkern.detectors.statistics.moments import RowMean
from trajkern.ops.paths import PathProjector


class LinearHead(Component, kind="linear-head"):
    """This component evaluates to W·h + b, so that a detector which has the head needs no logits."""

    needs = ("features", "head")

    weight: Tensor = stored()
    bias: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        assert fitting.head is not None
        self.weight, self.bias = fitting.head

    def evaluate(self, batch: Batch) -> Tensor:
        return self(batch.features)

    def __call__(self, features: Tensor) -> Tensor:
        return self._times_weight(features).add_(self.bias)

    def check_columns(self, fitting: Fitting) -> None:
        """Checks that the logits have a column for each row of the weights, for a detector that reads both."""
        if (columns := fitting.layout["logits"][0]) != len(self.weight):
            raise ValueError(f"the head gives {len(self.weight)} logits, but these activations have {columns}")

    def unbiased(self, batch: Batch) -> Tensor:
        """Returns W·h, which is computed once for the batch."""
        return batch.once((self, "unbiased"), lambda: self._times_weight(batch.features))

    def _times_weight(self, features: Tensor) -> Tensor:
        return self._projector([features], [self.weight.T], unit_states=False)[:, 0]

    @cached_property
    def _projector(self) -> PathProjector:
        return PathProjector()


class FeatureMean(Component, kind="feature-mean"):
    """This component evaluates to each feature vector's distance from the training mean."""

    needs = ("features",)

    sums: RowMean = accumulated(lambda _, fitting: RowMean(tuple(fitting.layout["features"]), fitting.device))
    mean: Tensor = stored()

    def update(self, batch: Batch) -> None:
        self.sums.add(batch.features)

    def finish(self, fitting: Fitting) -> None:
        self.mean = self.sums.finish().float()

    def evaluate(self, batch: Batch) -> Tensor:
        return (batch.features - self.mean).norm(dim=1).float()
