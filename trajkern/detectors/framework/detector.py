"""Defines the class that a detector subclasses."""

from trajkern.detectors.framework.detector_base import DetectorBase


class Detector(DetectorBase):
    """A detector gives each row of activations a score, which is higher for in-distribution (ID) inputs.

    To use one, get it from `create_detector`, and call `fit` and `score`. To write one, subclass this and declare:

    - `needs`, the inputs that it reads: any of features, logits, states, labels, head, val and val_labels;
    - its settings, as dataclass fields with defaults, and in `grid` the values of each that `tune` tries;
    - with `uses`, the components that it shares with other detectors;
    - with `stored`, the fields that fitting sets and saved files keep.

    Then define `evaluate`, and whichever of the other three it needs. `Component` documents each.

    - `start(fitting)` prepares for the training data.
    - `update(batch)` takes in one chunk of it.
    - `finish(fitting)` sets the stored fields.
    - `evaluate(batch)` returns the (N,) scores.

    Args:
        **settings: Values for the settings that the subclass declares.

    Raises:
        TypeError: There is no setting of a given name.
        ValueError: A setting is out of range.

    Examples:
        >>> import torch
        >>> from trajkern import Activations
        >>> from trajkern.detectors import Detector, stored
        >>> class DistanceToMean(Detector):
        ...     needs = ("features",)
        ...     order: float = 2.0
        ...     mean: torch.Tensor = stored()
        ...
        ...     def start(self, fitting):
        ...         self._total = 0
        ...
        ...     def update(self, batch):
        ...         self._total += batch.features.sum(0)
        ...
        ...     def finish(self, fitting):
        ...         self.mean = self._total / fitting.rows
        ...
        ...     def evaluate(self, batch):
        ...         return -(batch.features - self.mean).norm(self.order, dim=1)
        >>> detector = DistanceToMean(order=1).fit(Activations(features=torch.eye(2)))
        >>> detector.score(Activations(features=torch.tensor([[1.0, 0.0], [4.0, 4.0]])))
        tensor([-1., -7.])
    """

    grid = {}
