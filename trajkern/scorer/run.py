"""Turns a batch of inputs into its logits, scores and flags."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.core.activations import Activations, Labels
from trajkern.core.cautions import caution
from trajkern.core.devices import on_scoring_device, scoring_device
from trajkern.core.errors import PaddingWarning
from trajkern.detectors import Detector
from trajkern.detectors.framework.batch import rejecting_bad_rows
from trajkern.detectors.methods.patches import Patches
from trajkern.models import Recorder
from trajkern.models.inputs import Inputs
from trajkern.pipeline.calibration import Calibration
from trajkern.pipeline.conclude import output_logits
from trajkern.pipeline.head import Head
from trajkern.scorer.output import ScorerOutput
from trajkern.scorer.state import State


class Scored(NamedTuple):
    logits: Tensor | None
    score: Tensor
    input_sums: Tensor
    """A ReLU or a max pool can hide an infinity, so a row is also rejected if this (N, 1) sum of its input has one."""
    heat_map: Tensor | None = None


def score_inputs(recorder: Recorder, detector: Detector, head: Head, inputs: Inputs) -> Scored:
    device = recorder.device
    if scoring_device(device) == device:  # or it could not take float64 inputs, which the recorder narrows
        inputs = inputs.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))
    if recorder.perturbations:
        return score_recorded(detector, head, inputs.main, recorder.for_fitted(inputs, head.fitted, detector.readings))
    return score_recorded(detector, head, inputs.main, recorder.for_scoring(inputs, head.fitted))


def score_recorded(detector: Detector, head: Head, images: Tensor, acts: Activations) -> Scored:
    acts = head.apply(acts)
    sums = images.detach().sum(tuple(range(1, images.ndim)), keepdim=True, dtype=torch.float32).flatten(1)
    sums = on_scoring_device(sums)
    if isinstance(detector, Patches):
        heat_map = detector.heat_map(acts).masked_fill(~sums.isfinite()[:, :, None], math.inf)
        return Scored(output_logits(head, acts), -heat_map.amax((1, 2)), sums, heat_map)
    return Scored(output_logits(head, acts), detector.score(acts), sums)


def score_images(
    recorder: Recorder, detector: Detector, head: Head, images: Inputs | Tensor
) -> tuple[Tensor | None, Tensor]:
    """Returns the logits and the scores, for callers that have no calibration."""
    scored = score_inputs(recorder, detector, head, recorder.signature.bind(images))
    return scored.logits, rejecting_bad_rows(scored.score, [scored.input_sums])


def judged(scored: Scored, calibration: Calibration, rate: float, classes: Labels | None) -> ScorerOutput:
    """Adds the p-values and the flags. Calls, explanations and exported programs all end here."""
    score = scored.score if scored.score.dtype is torch.float64 else scored.score.float()
    verdict = calibration.judge(score, scored.input_sums, scored.logits, rate)
    # A score is minus its map's peak, so the score's threshold calibrates the mask too.
    mask = None if scored.heat_map is None else scored.heat_map > -calibration.threshold_on_device(rate)
    return ScorerOutput(scored.logits, *verdict, classes, scored.heat_map, mask)


def warn_if_fitted_without_masks(recorder: Recorder, state: State, inputs: Inputs) -> None:
    """Warns if the first releases, which kept no record of a fit's inputs, would have recorded these otherwise."""
    if state.inputs is None and (len(inputs.tensors) > 1 or recorder._skips_padding):
        caution(
            "this scorer was fitted by an earlier release, which gave the model one input and averaged every position, "
            "padding included. Its threshold may not suit what is recorded now: fit it again",
            PaddingWarning,
        )
