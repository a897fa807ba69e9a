"""The float64 algebra behind `Mahalanobis`, done once, before any kernel runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.core.tensors import as_dense_tensor
from trajkern.ops.inputs import Array, as_parameter

# Float32 whitening errs by about 3e-8 of the amplification, so this keeps it near 1e-4.
_MAX_FLOAT32_AMPLIFICATION = 3e3
# Past this, or its inverse, R or the differences that it whitens come near the ends of float32's range.
_MAX_FLOAT32_ENTRY = 1e25
_BAND = 256


def whitening_factor(covariance: Array, name: str, width: int) -> Tensor:
    """Returns an upper-triangular R, with a row for each direction that counts, such that RᵀR is the pseudo-inverse.

    R is float32, unless the covariance is so ill-conditioned, large or small that only float64 can apply it.
    """
    given = as_dense_tensor(covariance, name)
    checked = as_parameter(given, name, (width, width))
    matrix = checked.cpu().double()
    rounding = max(1e-3, width**0.5 * torch.finfo(given.dtype).eps if given.is_floating_point() else 0)
    if (matrix - matrix.T).abs().max() > rounding * matrix.abs().max():
        raise ValueError(f"{name} is not symmetric")
    try:
        values, vectors = torch.linalg.eigh(matrix / 2 + matrix.T / 2)
    except torch.linalg.LinAlgError as error:
        raise ValueError(f"{name} cannot be factored: look for entries of wildly different sizes") from error
    if not values.isfinite().all():
        raise ValueError(f"{name} is too large: its eigenvalues overflow float64")
    if values[0] < -rounding * values[-1]:
        raise ValueError(f"{name} is not positive semi-definite: it has the eigenvalue {float(values[0]):.3g}")

    kept = values > width * torch.finfo(torch.float64).eps * values[-1]
    if checked.dtype is torch.float32 and kept.any():
        kept &= values > _rounding_noise(matrix, values, vectors, given.dtype)
    if not kept.any():
        return torch.zeros(1, width, dtype=torch.float32, device=given.device)
    factor = torch.linalg.qr((vectors[:, kept] * values[kept].rsqrt()).T, mode="r").R

    amplification = (factor.square() @ matrix.diagonal().abs()).mean().mul(width / len(factor)).sqrt()
    in_range = 1 / _MAX_FLOAT32_ENTRY < factor.abs().max() < _MAX_FLOAT32_ENTRY
    dtype = torch.float32 if in_range and amplification <= _MAX_FLOAT32_AMPLIFICATION else torch.float64
    return factor.to(given.device, dtype).contiguous()


def inverse_cholesky(covariance: Tensor) -> Tensor:
    """Returns the float32 upper-triangular R with RᵀR = covariance⁻¹, for a well-conditioned matrix."""
    # Reversing the columns turns LLᵀ into UUᵀ, whose inverse has the form that the kernels take.
    return _inverse_of_upper(torch.linalg.cholesky(covariance.flip(0, 1)).float().flip(0, 1))


def _inverse_of_upper(upper: Tensor) -> Tensor:
    """Solves for a band of columns at a time, which skips the zeros and so takes a third of the work."""
    inverse = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    for first in range(0, len(upper), _BAND):
        end = first + _BAND
        inverse[:end, first:end] = torch.linalg.solve_triangular(
            upper[:end, :end], inverse[:end, first:end], upper=True
        )
    return inverse


def _rounding_noise(matrix: Tensor, values: Tensor, vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns how much of each eigenvalue may be only the rounding of a covariance that came in float32 or less."""
    width, eps = len(matrix), torch.finfo(torch.float32).eps
    # A constant column has the variance of its mean's rounding.
    floor = (width * eps) ** 2 * values[-1]
    # An entry errs in proportion to its two columns' deviations, so a direction errs by a share of their variances.
    variances = matrix.diagonal().clamp_min(floor)
    along = variances @ vectors.square()
    correlations = matrix / (variances[:, None] * variances).sqrt()
    from_storing = torch.finfo(dtype).eps * float(correlations.norm(dim=1).max()) if dtype.is_floating_point else 0
    seen_below_zero = 2 * float((-values / along).where(values < -floor, 0).max())
    return (max(2 * width**0.5 * eps, from_storing, seen_below_zero) * along).clamp_min(floor)


class Discriminants(NamedTuple):
    """The nearest class minimises offsets[c] + weights[c]·(x − centre), which needs no whitening of x."""

    centre: Tensor
    weights: Tensor
    offsets: Tensor


def discriminants(means: Tensor, factor: Tensor, background_mean: Tensor | None) -> Discriminants:
    """Returns the linear class scores. They are centred on any background, so that both read the same x − centre."""
    dtype = torch.float32 if means.is_mps else torch.float64
    means, factor = means.to(dtype), factor.to(dtype)
    centre = means.mean(0) if background_mean is None else background_mean.to(dtype)
    whitened = (means - centre) @ factor.T
    return Discriminants(centre, -2 * whitened @ factor, whitened.square().sum(1))
