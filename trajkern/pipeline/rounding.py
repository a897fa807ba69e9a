"""Widens the calibration scores of repeated inputs, so that rounding alone cannot flag the very same input.

A model rounds differently at each batch size. Where many calibration scores tie, an input that falls a last bit below
them would rank below them all. A detector that was fitted on no spread also magnifies such an error without limit, so
the margin is measured through the detector.
"""

import math
from typing import Any

import torch
from torch import Tensor

from trajkern.core.activations import Activations, arguments_of, map_nested
from trajkern.detectors import Detector
from trajkern.ops import KnnBank
from trajkern.splitting.duplicates import compared_fields

_FEWEST_REPEATS = 3
_REPEAT_TOLERANCE = 1e-5
_COMPARED_COLUMNS = 64
_FLOAT32_ERROR = 1e-4
"""This is well above what the sums of a deep network lose in float32."""
_FLOAT64_NOISE = 1e-13
_DRAWS = 4


def relative_error(dtype: torch.dtype, device: torch.device) -> float:
    """Returns a generous bound on how far a model's activations differ between batch sizes, relative to their size."""
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    elif device.type == "cuda" and dtype == torch.float32:
        dtype = torch.float16  # convolutions default to TF32, which has as few digits
    return max(_FLOAT32_ERROR, 2 * torch.finfo(dtype).eps)


def calibration_scores(detector: Detector, rows: Activations, error: float | None = _FLOAT32_ERROR) -> Tensor:
    """Scores calibration rows. A repeated row gets the lowest score that a relative `error` could give it.

    For a user's own vectors, `error` is None.
    """
    scores = detector.score(rows)
    if len(rows) < _FEWEST_REPEATS or not (repeated := _repeated(rows)).any():
        return scores
    error = _error_of_vectors(rows) if error is None else error
    generator, index = torch.Generator().manual_seed(0), repeated.to(scores.device)
    moved = [detector.score(_disturbed(rows[repeated], error, generator)) - scores[index] for _ in range(_DRAWS)]
    margins = torch.zeros_like(scores).index_put((index,), torch.stack(moved).abs().amax(0).nan_to_num(0, 0, 0))
    # A saturated score, such as a softmax of 1, may not move at all in these draws.
    last_bits = 4 * torch.finfo(scores.dtype).eps * scores.abs()
    return scores.where(~index, scores - 2 * margins - last_bits)


def _error_of_vectors(rows: Activations) -> float:
    """Scales the error to the columns' spread, since measurements such as 100,000 ± 1 are not noisy for being large."""
    values = compared_fields(rows)[0].double()
    shares = values.std(0) / _sizes(values).amax(0)
    return _FLOAT32_ERROR * float(shares.where(shares > _FLOAT64_NOISE, math.nan).nanmedian().nan_to_num(1))


def _repeated(rows: Activations) -> Tensor:
    """Returns which rows equal at least two others, but for rounding."""
    values = compared_fields(rows)[0].cpu().double()
    values = values[:, :: math.ceil(values.shape[1] / _COMPARED_COLUMNS)]
    values = (values / _sizes(values).amax(0)).nan_to_num().float()
    return KnnBank(values).kth_distance(values, _FEWEST_REPEATS) <= _REPEAT_TOLERANCE**2


def _sizes(values: Tensor) -> Tensor:
    """Returns what each entry's error scales with: itself, and its row's typical entry, since terms may cancel."""
    sizes = values.abs()
    return sizes + sizes.where(sizes > 0, math.nan).nanmedian(1, keepdim=True).values.nan_to_num()


def _disturbed(rows: Activations, error: float, generator: torch.Generator) -> Activations:
    def disturb(field: Any) -> Any:
        if not isinstance(field, Tensor) or field.ndim != 2:
            return field
        noise = torch.randn(field.shape, generator=generator, device="cpu").to(field)
        return field + error * _sizes(field) * noise

    return Activations(**map_nested(disturb, arguments_of(rows)))
