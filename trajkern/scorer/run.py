"""Turns a batch of inputs into its logits and scores."""

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.cautions import caution
from trajkern.core.errors import PaddingWarning
from trajkern.detectors import Detector
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.models import Recorder
from trajkern.models.inputs import Inputs
from trajkern.pipeline.head import Head
from trajkern.scorer.state import State


def score_images(
    recorder: Recorder, detector: Detector, head: Head, images: Inputs | Tensor
) -> tuple[Tensor | None, Tensor]:
    device = recorder.device
    inputs = recorder.signature.bind(images).map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))
    return score_recorded(detector, head, inputs.main, recorder(inputs, head.fitted))


def warn_if_fitted_without_masks(recorder: Recorder, state: State, inputs: Inputs) -> None:
    """Warns if the first releases, which kept no record of a fit's inputs, would have recorded these otherwise."""
    if state.inputs is None and (len(inputs.tensors) > 1 or recorder._skips_padding):
        caution(
            "this scorer was fitted by an earlier release, which gave the model one input and averaged every position, "
            "padding included. Its threshold may not suit what is recorded now: fit it again",
            PaddingWarning,
        )


def score_recorded(detector: Detector, head: Head, images: Tensor, acts: Activations) -> tuple[Tensor | None, Tensor]:
    acts = head.apply(acts)
    # A ReLU or a max pool can hide an infinity, so the activations alone do not tell.
    pixel_sums = images.detach().sum(tuple(range(1, images.ndim)), keepdim=True, dtype=torch.float32).flatten(1)
    logits = acts.logits if head.path is None else head.path.log_probabilities(acts)
    return logits, rejecting_bad_rows(detector.score(acts), [pixel_sums])
