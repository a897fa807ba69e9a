"""The float64 algebra behind `Mahalanobis`, done once, before any kernel runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajkern.core.tensors import as_dense_tensor
from trajkern.ops.inputs import Array, as_parameter
from trajkern.ops.precision import wide

# Float32 whitening errs by about 3e-8 of the amplification, so this keeps it near 1e-4.
_MAX_FLOAT32_AMPLIFICATION = 3e3
# Past this power of ten, up or down, a column of R or what it whitens comes near the ends of float32's range.
_MAX_FLOAT32_EXPONENT = 25
# The rounding of a mean gives a constant column a deviation of up to about this many of its last places.
_PLACES_IN_A_CONSTANT = 64
_BAND = 256


def whitening_state(covariance: Array, name: str, means: Tensor, rtol: float = 0) -> dict[str, Tensor]:
    """Returns `factor`, an upper-triangular R with a row for each direction that counts. RᵀR is the pseudo-inverse.

    R is float32, unless the covariance is so ill-conditioned, large or small that only float64 can apply it. Rounded,
    it would leak the directions that it ignores, so then `remainder` holds what the rounding took off.
    """
    given, width = as_dense_tensor(covariance, name), means.shape[-1]
    checked = as_parameter(given, name, (width, width))
    matrix = checked.cpu().double()
    rounding = max(1e-3, width**0.5 * torch.finfo(given.dtype).eps if given.is_floating_point() else 0)
    if (matrix - matrix.T).abs().max() > rounding * matrix.abs().max():
        raise ValueError(f"{name} is not symmetric")
    matrix = matrix / 2 + matrix.T / 2
    if not matrix.trace().isfinite():
        raise ValueError(f"{name} is too large: its eigenvalues overflow float64")

    dtype = given.dtype if checked.dtype is torch.float32 else torch.float64
    variances = matrix.diagonal()
    floors = _noise_floors(variances, means, checked.dtype).clamp_min(rtol * float(variances.max()))
    varies = variances > floors
    factor, is_definite = _factor(matrix, varies, floors, dtype, rounding)
    if not is_definite or matrix[~varies].any():
        values = torch.linalg.eigvalsh(matrix / matrix.abs().max()) * matrix.abs().max()
        if not values[0] >= -rounding * values[-1]:
            raise ValueError(f"{name} is not positive semi-definite: it has the eigenvalue {float(values[0]):.3g}")
    if not is_definite:  # only at the scale of its small columns, which are therefore noise
        factor, _ = _factor(matrix, varies & (variances > -2 * values[0]), floors, dtype, rounding)
    if not len(factor):
        return {"factor": torch.zeros(1, width, dtype=torch.float32, device=given.device)}

    amplification = (factor.square() @ variances.abs()).mean().mul(width / len(factor)).sqrt()
    largest = factor.abs().amax(0)
    in_range = largest[largest > 0].log10().abs().max() < _MAX_FLOAT32_EXPONENT
    state = {"factor": factor.float() if in_range and amplification <= _MAX_FLOAT32_AMPLIFICATION else factor}
    if state["factor"] is not factor and _can_leak(factor):
        state["remainder"] = (factor - state["factor"]).float()
    return {key: tensor.to(given.device).contiguous() for key, tensor in state.items()}


def whitening_factor(covariance: Array, name: str, width: int) -> Tensor:
    """Returns R alone, for means at the origin."""
    return whitening_state(covariance, name, torch.zeros(width))["factor"]


def _can_leak(factor: Tensor) -> bool:
    """Returns whether the factor ignores a direction by cancelling terms, rather than by a column of zeros."""
    return len(factor) < factor.shape[1] and len(factor) < int(factor.any(0).sum())


def unrounded(factor: Tensor, remainder: Tensor | None) -> Tensor:
    """Returns the factor in float64, with what rounding took off it."""
    return wide(factor) if remainder is None else wide(factor) + remainder


def exact_if_leaking(factor: Tensor, remainder: Tensor | None) -> Tensor:
    """Returns what a kernel whitens with where float32 cancels. It has no rows if the factor cannot leak."""
    return unrounded(factor, remainder) if _can_leak(factor) else wide(factor[:0])


def _factor(
    matrix: Tensor, columns: Tensor, floors: Tensor, dtype: torch.dtype, rounding: float
) -> tuple[Tensor, bool]:
    """Returns R for the chosen columns, and whether their correlations are positive semi-definite within `rounding`.

    The rank is judged on the correlations, so it does not depend on the columns' units.
    """
    if not columns.any():
        return matrix[:0], True
    if not columns.all():
        matrix = matrix[columns][:, columns]
    spreads = matrix.diagonal().sqrt()
    correlations = (matrix / spreads / spreads[:, None]).clamp_(-2, 2)  # past 1 it is indefinite anyway
    width, noise, floors = len(matrix), _rounding_noise(correlations, dtype), floors[columns] / matrix.diagonal()
    resolution = width * torch.finfo(torch.float64).eps

    lower, failed = torch.linalg.cholesky_ex(correlations.flip(0, 1))
    factor, is_definite = None if failed else _inverse_of_upper(lower.flip(0, 1)), True
    # The inverse's trace bounds the least eigenvalue, which mostly saves finding them all.
    if factor is not None and factor.square().sum(0) @ floors.clamp_min(max(noise, width * resolution)) < 0.5:
        factor = factor / spreads
    else:
        values, vectors = torch.linalg.eigh(correlations)
        is_definite = bool(values[0] >= -rounding * values[-1])
        kept = values > (floors @ vectors.square()).clamp_min(
            max(noise, resolution * float(values[-1]), -2 * float(values[0]))
        )
        whitening = (vectors[:, kept] * values[kept].rsqrt()).T / spreads
        # The pseudo-inverse ignores the null space in the columns' own units.
        ignored = torch.linalg.qr(vectors[:, ~kept] / spreads[:, None]).Q
        factor = torch.linalg.qr(whitening - whitening @ ignored @ ignored.T, mode="r").R
    return factor.new_zeros(len(factor), len(columns)).masked_scatter_(columns, factor), is_definite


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


def _noise_floors(variances: Tensor, means: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the variance that rounding may have given each column. It is also negligible beside the largest."""
    width, eps = len(variances), torch.finfo(dtype).eps
    negligible = max(width * torch.finfo(torch.float64).eps, (width * eps) ** 2) * float(variances.max().clamp_min(0))
    sizes = means.cpu().double().reshape(-1, width).abs().amax(0)
    return (_PLACES_IN_A_CONSTANT * eps * sizes).square().clamp_max(negligible)


def _rounding_noise(correlations: Tensor, dtype: torch.dtype) -> float:
    """Returns how large an eigenvalue may be only the rounding of a covariance that came in float32 or less."""
    if dtype is torch.float64:
        return 0.0
    from_storing = torch.finfo(dtype).eps * float(correlations.norm(dim=1).max()) if dtype.is_floating_point else 0
    return max(2 * len(correlations) ** 0.5 * torch.finfo(torch.float32).eps, from_storing)


class Discriminants(NamedTuple):
    """The nearest class minimises offsets[c] + weights[c]·(x − centre), which needs no whitening of x."""

    centre: Tensor
    weights: Tensor
    offsets: Tensor


def discriminants(means: Tensor, factor: Tensor, background_mean: Tensor | None) -> Discriminants:
    """Returns the linear class scores. They are centred on any background, so that both read the same x − centre."""
    return discriminants_and_whitened(means, factor, background_mean)[0]


def discriminants_and_whitened(means: Tensor, factor: Tensor, centre: Tensor | None) -> tuple[Discriminants, Tensor]:
    """Returns the linear class scores, and the whitened means that they come from."""
    means, factor = wide(means), wide(factor)
    centre = means.mean(0) if centre is None else wide(centre)
    whitened = (means - centre) @ factor.T
    return Discriminants(centre, -2 * whitened @ factor, whitened.square().sum(1)), whitened
