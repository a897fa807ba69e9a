"""Runs a detector on a model as benchmarks do: fitted on every row, with no calibration."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.activations import Labels
from trajkern.core.errors import NotFittedError
from trajkern.detectors import Detector
from trajkern.models.batches import bind_batch
from trajkern.models.inputs import Inputs
from trajkern.pipeline.head import FitHead, Head
from trajkern.pipeline.record import recorder_for
from trajkern.pipeline.run import run_pipeline
from trajkern.scorer.run import score_images


class BoundDetector:
    """This class pairs a detector with the model whose activations it scores, for the adapters."""

    def __init__(self, model: nn.Module, detector: Detector, layers: Sequence[str] | None) -> None:
        self.detector, self.head = detector, Head()
        self._recorder_for = partial(recorder_for, model, [detector], layers)
        self._recorder = self._recorder_for()

    def fit(
        self, train: Iterable[Any], val: Iterable[Any] | None, fit_head: FitHead, seed: int, progress: bool
    ) -> None:
        """Fits a copy of the detector and then adopts it, so that a failed fit changes nothing."""
        detector = self.detector.with_settings()
        fit_head = fit_head if detector.inputs & {"logits", "head"} else False
        val = val if "val" in detector.inputs else None
        recorder = self._recorder_for(states=fit_head == "path")
        head = run_pipeline(recorder, detector, train, val, None, fit_head, seed, progress)[0]
        self.detector, self.head, self._recorder = detector, head, recorder

    def bind(self, batch: Any) -> tuple[Inputs, Labels | None]:
        return bind_batch(self._recorder, batch)

    def inputs_of(self, images: Any) -> Inputs:
        return self._recorder.signature.bind(images if isinstance(images, Mapping) else torch.as_tensor(images))

    def __call__(self, images: Any) -> tuple[Tensor | None, Tensor]:
        """Returns the logits and the scores, on the model's device."""
        if not self.detector.fitted:
            raise NotFittedError(f"the {self.detector.name} detector is not fitted")
        device = self._recorder.scoring_device
        self.head = self.head.to(device)
        return score_images(self._recorder, self.detector.to(device), self.head, self.inputs_of(images))
