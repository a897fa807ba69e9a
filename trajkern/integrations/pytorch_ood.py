"""Adapts any detector to the interface of `pytorch_ood.api.Detector`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from trajkern.core.activations import Labels
from trajkern.core.optional import import_optional
from trajkern.core.tensors import as_tensor
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.integrations.bound import BoundDetector
from trajkern.models.inputs import Inputs

if not TYPE_CHECKING:
    import_optional("pytorch_ood", "pytorch-ood")
from pytorch_ood import api


class PytorchOodDetector(api.Detector):
    """This adapter makes a detector and a model work as one of pytorch-ood's detectors.

    As in pytorch-ood, scores are higher for OOD, and rows with a negative label are left out of the fit. No rows are
    held out to calibrate.

    Args:
        model: Any module that takes one batch of images.
        detector: A name from `list_detectors`, or a detector, whose settings are copied.
        layers: Names from `model.named_modules()` to record in place of the native blocks.
        fit_head: Whether to fit a linear head. By default one is fitted only if the model does not predict the labels.
        seed: The seed of the splits and the fit.
        **settings: The detector's settings, such as `k`.

    Raises:
        TypeError: The detector has no setting of a given name.
        ValueError: There is no such detector or layer, or a setting is out of range.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
        >>> images, labels = torch.randn(100, 3, 6, 6), torch.arange(100) % 2
        >>> PytorchOodDetector(model, "knn", k=5).fit([(images, labels)]).predict(images[:4]).shape
        torch.Size([4])
    """

    def __init__(
        self,
        model: nn.Module,
        detector: str | Detector = "default",
        *,
        layers: Sequence[str] | None = None,
        fit_head: bool | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self.model, self._layers, self._fit_head, self._seed = model, layers, fit_head, seed
        self._bind(as_detector(detector, **settings))
        self.hyperparameter_space = {name: list(values) for name, values in self.detector.search_space.items()}

    @property
    def detector(self) -> Detector:
        """Returns the trajkern detector, which is fitted after `fit`."""
        return self._bound.detector

    def fit(self, data_loader: Iterable[Any], val: Iterable[Any] | None = None) -> "PytorchOodDetector":
        """Fits the detector on ID data, which is read once. A failed fit changes nothing.

        Args:
            data_loader: Batches of (images, labels).
            val: Other ID batches, for a detector that fits on held-out data. Without them, it holds some rows out.

        Returns:
            This adapter.

        Raises:
            MissingInputError: The detector needs labels or logits that the data or the model does not give.
            TooLittleDataError: There are too few rows for the detector.
        """
        val = None if val is None else _without_negative_labels(val, self._bound.bind)
        self._bound.fit(_without_negative_labels(data_loader, self._bound.bind), val, self._fit_head, self._seed, True)
        return self

    def predict(self, x: Tensor) -> Tensor:
        """Scores a batch.

        Args:
            x: A batch of preprocessed images, or a dict of the model's inputs.

        Returns:
            The (N,) scores, which are higher for OOD, on the model's device.

        Raises:
            pytorch_ood.api.RequiresFittingException: The detector learns from data, and has not been fitted.
        """
        if not self.detector.fitted:
            if self.requires_fit:
                raise api.RequiresFittingException
            inputs = self._bound.inputs_of(x)
            rows = inputs.map_rows(lambda tensor: tensor[:8].nan_to_num(0, 0, 0))
            sample = rows if len(inputs.main) else inputs.repeat_first(1)
            self._bound.fit([sample], None, False, self._seed, False)  # it only learns the widths
        return -self._bound(x)[1]

    def get_hyperparameters(self) -> dict[str, Any]:
        """Returns the current value of each setting in `hyperparameter_space`."""
        return {name: self.detector.setting(name) for name in self.hyperparameter_space}

    def set_hyperparameters(self, **settings: Any) -> "PytorchOodDetector":
        """Changes settings. The detector must then be fitted again.

        Args:
            **settings: The new values.

        Returns:
            This adapter.

        Raises:
            TypeError: The detector has no setting of a given name.
            ValueError: A value is out of range.
        """
        self._bind(self.detector.with_settings(**settings))
        return self

    def _bind(self, detector: Detector) -> None:
        self._bound = BoundDetector(self.model, detector, self._layers)
        self.requires_fit = detector.reads_all_of_train or "val" in detector.inputs or bool(self._fit_head)


def _without_negative_labels(
    batches: Iterable[Any], bind: Callable[[Any], tuple[Inputs, Labels | None]]
) -> Iterator[Any]:
    for inputs, labels in map(bind, batches):
        if isinstance(labels, np.ndarray) and labels.dtype.kind == "f":
            labels = as_tensor(labels, "labels")
        if isinstance(labels, Tensor):
            kept = (labels >= 0).to(inputs.main.device)
            inputs, labels = inputs.map_rows(itemgetter(kept)), labels[labels >= 0]
        yield inputs, labels
