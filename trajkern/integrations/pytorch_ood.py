"""Any trajkern detector as a `pytorch_ood.api.Detector`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from trajkern.core.optional import import_optional
from trajkern.core.tensors import as_tensor
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.integrations.bound import BoundDetector
from trajkern.models import split_batch

if not TYPE_CHECKING:
    import_optional("pytorch_ood", "pytorch-ood")
from pytorch_ood import api


class PytorchOodDetector(api.Detector):
    """Scores are higher for OOD, and rows with a negative label are left out of the fit, as in pytorch-ood.

    The arguments are `Scorer`'s. Every training row is used, since nothing is calibrated.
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
        return self._bound.detector

    def fit(self, data_loader: Iterable[Any], val: Iterable[Any] | None = None) -> "PytorchOodDetector":
        """`val` is for detectors that fit on held-out ID data; without it they hold some out."""
        self._bound.fit(_known(data_loader), None if val is None else _known(val), self._fit_head, self._seed, True)
        return self

    def predict(self, x: Tensor) -> Tensor:
        if not self.detector.fitted:
            if self.requires_fit:
                raise api.RequiresFittingException
            x = as_tensor(x, "x")
            sample = x[:8].nan_to_num(0, 0, 0) if len(x) else x.new_zeros(1, *x.shape[1:])
            self._bound.fit([sample], None, False, self._seed, False)  # it only learns the widths
        return -self._bound(x)[1]

    def get_hyperparameters(self) -> dict[str, Any]:
        return {name: self.detector.setting(name) for name in self.hyperparameter_space}

    def set_hyperparameters(self, **settings: Any) -> "PytorchOodDetector":
        """The detector then needs fitting again."""
        self._bind(self.detector.with_settings(**settings))
        return self

    def _bind(self, detector: Detector) -> None:
        self._bound = BoundDetector(self.model, detector, self._layers)
        self.requires_fit = detector.reads_all_of_train or "val" in detector.inputs or bool(self._fit_head)


def _known(batches: Iterable[Any]) -> Iterator[Any]:
    for inputs, labels in map(split_batch, batches):
        if isinstance(labels, np.ndarray) and labels.dtype.kind == "f":
            labels = as_tensor(labels, "labels")
        if isinstance(labels, Tensor):
            inputs, labels = inputs[(labels >= 0).to(inputs.device)], labels[labels >= 0]
        yield inputs, labels
