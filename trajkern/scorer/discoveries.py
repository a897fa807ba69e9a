"""Judges a batch as a whole: which inputs to flag at a false discovery rate, and what share of it is OOD."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from trajkern.core.cautions import caution
from trajkern.core.errors import CalibrationWarning, SmallDataWarning
from trajkern.pipeline.calibration import Calibration
from trajkern.scorer.other_outputs import OTHER_OUTPUTS, is_from_another
from trajkern.scorer.output import ScorerOutput

Outputs = ScorerOutput | Iterable[ScorerOutput]

_STOREY_LEVEL = 0.5


def checked_outputs(outputs: Outputs, calibration: Calibration, false_alarm_rate: float) -> Iterator[ScorerOutput]:
    """Yields the outputs, and warns once if some are not this calibration's."""
    has_warned = False
    for out in _each(outputs):
        if not has_warned and (has_warned := is_from_another(out, calibration, false_alarm_rate)):
            caution(OTHER_OUTPUTS, CalibrationWarning)
        yield out


def discoveries_in(outputs: Outputs, calibration: Calibration, rate: float) -> Tensor:
    """Applies the Benjamini–Hochberg procedure, which holds for p-values that share a calibration set."""
    p_values, floors, _ = _plain_p_values(outputs, calibration)
    ascending = p_values.sort().values
    passing = ascending[ascending * len(p_values) <= rate * torch.arange(1, len(p_values) + 1).to(p_values)]
    flags = p_values <= (passing[-1] if len(passing) else 0)
    if len(p_values):
        _warn_if_too_coarse(flags, p_values == floors, float(floors.min()), rate, calibration)
    return flags


def ood_share_of(outputs: Outputs, calibration: Calibration) -> float:
    """Returns Storey's estimate, which takes the p-values above one half for half of the in-distribution inputs."""
    p_values, floors, pooled = _plain_p_values(outputs, calibration)
    if not len(p_values):
        raise ValueError("there are no inputs, so they have no OOD share")
    # A class without samples gives every input a p-value of 1, and OOD inputs are the likeliest to be predicted as one.
    p_values = p_values.where(floors <= _STOREY_LEVEL, pooled)
    return max(0.0, 1 - int((p_values > _STOREY_LEVEL).sum()) / (len(p_values) * (1 - _STOREY_LEVEL)))


def _each(outputs: Outputs) -> Iterator[ScorerOutput]:
    for out in outputs if isinstance(outputs, Iterable) and not isinstance(outputs, Mapping) else [outputs]:
        if not isinstance(out, ScorerOutput):
            raise TypeError(f"pass what the scorer returned, or several such results, not a {type(out).__name__}")
        yield out


def _plain_p_values(outputs: Outputs, calibration: Calibration) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each input's p-value without `confidence`, the smallest it could have, and the one among all classes."""
    device, parts = calibration.scores.device, [torch.empty(3, 0, dtype=torch.float64, device="cpu")]
    for out in _each(outputs):
        scores, logits = out.score.to(device), None if out.logits is None else out.logits.to(device)
        lowest = torch.full_like(scores, -math.inf)
        in_group = [calibration.p_value_in_group(each, logits) for each in (scores, lowest)]
        parts.append(torch.stack([*in_group, calibration.p_value(scores)]).cpu())
    p_values, floors, pooled = torch.cat(parts, 1)
    return p_values, floors, pooled


def _warn_if_too_coarse(flags: Tensor, is_lowest: Tensor, floor: float, rate: float, calibration: Calibration) -> None:
    """Warns where the size of the calibration set, and not the scores, kept inputs from being flagged."""
    missed, of_class = int((is_lowest & ~flags).sum()), " of their class" * calibration.promise.per_class
    if not missed and floor <= rate:
        return
    needed = math.ceil(len(flags) / (rate * max(1, int(flags.sum()) + missed))) - 1
    if missed:
        effect = f"{missed:,} of {len(flags):,} inputs score below every sample{of_class}, and are not flagged"
    else:
        effect = f"none of the {len(flags):,} inputs could have been flagged, whatever it scored"
    caution(
        f"the calibration set is too small for a false discovery rate of {100 * rate:g}%: {effect}. To flag "
        f"{'these' if missed else 'a single one'} takes {needed:,} samples{of_class}, and there are "
        f"{len(calibration):,} in all: calibrate with more, or raise the rate",
        SmallDataWarning,
    )
