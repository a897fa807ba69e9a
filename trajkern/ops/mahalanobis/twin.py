"""The Mahalanobis distance in plain torch: in float64, and in a float32 form that can be exported."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, cdist
from torch.nn.functional import linear

from trajkern.ops.mahalanobis.whitening import discriminants_and_whitened, unrounded
from trajkern.ops.precision import wide
from trajkern.ops.streams import reading

# Float64 scores err by about 1e-15 of a class's squared distance from the centre. Past this, differences are taken.
_MAX_OFFSET = 1e10


def pack(
    means: Tensor,
    factor: Tensor,
    background_mean: Tensor | None = None,
    background_factor: Tensor | None = None,
    remainder: Tensor | None = None,
    background_remainder: Tensor | None = None,
) -> Callable[..., Any]:
    means, factor = wide(means), unrounded(factor, remainder)
    background_factor = None if background_factor is None else unrounded(background_factor, background_remainder)
    (centre, weights, offsets), whitened = discriminants_and_whitened(means, factor, background_mean)
    far_means = whitened if offsets.max() > _MAX_OFFSET else None

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        x = wide(x)
        finite = x.isfinite().all(1)

        def distance(mean: Tensor, whitening: Tensor) -> Tensor:
            return linear(x - mean, whitening).square().sum(1).float().where(finite, math.nan)

        if far_means is None:
            scores = linear(x - centre, weights, offsets)
        else:
            scores = cdist(linear(x - centre, factor), far_means, compute_mode="donot_use_mm_for_euclid_dist")
        classes = scores.argmin(1).where(finite, 0)
        if with_background and background_factor is not None:
            return distance(means[classes], factor), classes, distance(centre, background_factor)
        return distance(means[classes], factor), classes

    return reading(nearest, means, factor, background_factor, centre, weights, offsets, far_means)


def pack_for_export(
    means: Tensor,
    factor: Tensor,
    background_mean: Tensor | None = None,
    background_factor: Tensor | None = None,
    remainder: Tensor | None = None,
    background_remainder: Tensor | None = None,
) -> Callable[..., Any]:
    """Returns a search among whitened means, since linear class scores would cancel in float32."""
    centre = (means.mean(0) if background_mean is None else background_mean).to(factor.dtype)
    whitened_means = linear(means.double() - centre, factor.double()).to(factor.dtype)
    norms = whitened_means.square().sum(1)

    def nearest(x: Tensor, with_background: bool) -> tuple[Tensor, ...]:
        whitened = linear((x - centre).to(factor.dtype), factor)
        classes = linear(-2 * whitened, whitened_means, norms).argmin(1)
        results = (whitened - whitened_means[classes]).square().sum(1).float(), classes
        if not with_background or background_factor is None:
            return results
        return *results, linear((x - centre).to(background_factor.dtype), background_factor).square().sum(1).float()

    return nearest
