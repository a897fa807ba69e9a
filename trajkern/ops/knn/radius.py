"""The `at_most` of a search: the distance beyond which rows count as absent."""

import math
from typing import Any

import torch
from torch import Tensor

_GREATEST_FLOAT32 = torch.finfo(torch.float32).max


def as_number(at_most: Any) -> float | None:
    if at_most is None:
        return None
    if isinstance(at_most, bool) or not (isinstance(at_most, (int, float)) or _is_real_scalar(at_most)):
        raise TypeError(f"at_most must be one real number, not {at_most!r}")
    return float(at_most)


def _is_real_scalar(value: Any) -> bool:
    return getattr(value, "shape", None) == () and type(value.item()) in (int, float)


def as_radius(at_most: Any) -> float:
    """Returns `at_most` as the kernels take it, which is infinite where there is no limit."""
    radius = as_number(at_most)
    if radius is None or radius > _GREATEST_FLOAT32:
        return math.inf
    if not radius >= 0:
        raise ValueError(f"at_most = {radius} must not be negative or NaN: it is a distance")
    return abs(radius)  # the CUDA kernels order distances by their bits, and −0.0 would come last


def clipped(distances: Tensor, indices: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Gives the neighbours beyond `radius` that distance, and the index −1."""
    if radius == math.inf:
        return distances, indices
    beyond = distances > radius
    return distances.masked_fill(beyond, radius), indices.masked_fill(beyond, -1)
