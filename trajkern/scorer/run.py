"""From a batch of images to its logits and scores."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.detectors import Detector
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.detectors.framework.detector_base import readings_of
from trajkern.models import Recorder
from trajkern.models.readings import MapReading
from trajkern.scorer.head import Head


def recorder_for(
    model: nn.Module, detectors: Sequence[Detector], layers: Sequence[str] | None, *, states: bool = False
) -> Recorder:
    """It looks for blocks only with `states`, or if one of the detectors reads them."""
    readings = readings_of(detectors)
    reads_maps = any(isinstance(reading, MapReading) for reading in readings)
    reads_states = states or any("states" in detector.inputs for detector in detectors)
    return Recorder(model, layers if layers or reads_maps or reads_states else [], readings)


def score_images(recorder: Recorder, detector: Detector, head: Head, images: Tensor) -> tuple[Tensor | None, Tensor]:
    device = recorder.device
    images = images.to(device, non_blocking=device.type == "cuda")
    return score_recorded(detector, head, images, recorder(images, head.fitted))


def score_recorded(detector: Detector, head: Head, images: Tensor, acts: Activations) -> tuple[Tensor | None, Tensor]:
    acts = head.apply(acts)
    # A ReLU or a max pool can hide an infinity, so the activations alone do not tell.
    pixel_sums = images.detach().sum(tuple(range(1, images.ndim)), keepdim=True, dtype=torch.float32).flatten(1)
    logits = acts.logits if head.path is None else head.path.log_probabilities(acts)
    return logits, rejecting_bad_rows(detector.score(acts), [pixel_sums])
