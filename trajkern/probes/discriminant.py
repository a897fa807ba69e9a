"""Computes a linear head in closed form, by linear discriminant analysis, from statistics that can be added up."""

import math

import torch
from torch import Tensor

from trajkern.core.errors import TooLittleDataError
from trajkern.detectors.statistics.gaussians import oracle_shrinkage
from trajkern.detectors.statistics.moments import ClassMoments

RIDGE = 1.0

_LEAST_RIDGE = 1e-6
"""This share of the features' variance stands in where there is no spread within classes, as with one row to each."""
_LEAST_SIGNAL = 0.01
"""At least this share of the spread between the class means is taken to be real."""
_DISTANCE_PER_TEMPERATURE = 17.0
"""The temperature is 1, plus the squared distance between neighbouring classes divided by this."""
_SAMPLED_CLASSES = 128
_FEWEST_FOR_ONE_UNIT = 32
_DOMINATED = 0.01


def fit_discriminant(moments: ClassMoments, ridge: float = RIDGE, *, any_units: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the float32 (W, b) of a linear discriminant, with a row for each class number of `moments`.

    The classes are Gaussians with one covariance, and their priors are their shares of the rows. The result does not
    depend on how the rows were ordered or divided. The rows of W sum to 0. A class number that had no rows is never
    predicted.

    Args:
        moments: The moments of the raw features.
        ridge: This many times the covariance's trace, over its degrees of freedom, is added to its diagonal.
        any_units: Whether the columns may be in different units, so that one ridge could hide the small ones.

    Raises:
        TooLittleDataError: If `moments` has no rows.
    """
    seen = moments.counts > 0
    if not seen.any():
        raise TooLittleDataError("a head needs labelled rows, but there are none")
    counts = moments.counts[seen]
    centre, overall = moments.background()
    variances = moments.covariance.diagonal() + _LEAST_RIDGE * overall.diagonal()
    units = _units(variances, centre) if any_units else torch.ones_like(centre)
    whitening, scatter = _whitening(moments, units, ridge, _LEAST_RIDGE * float((overall.diagonal() / units**2).mean()))
    means, errors = _shrunk((moments.means[seen] - centre) @ whitening, scatter / counts)
    # Real classes have heavier tails than Gaussians, so the further apart they are, the more a Gaussian is too sure.
    temperature = 1 + _neighbour_distance(means) / _DISTANCE_PER_TEMPERATURE
    slopes = means @ whitening.T / temperature
    # The error of a mean adds to every squared distance from it, which would count against small classes.
    offsets = counts.log() + (errors - means.square().sum(1)) / (2 * temperature)

    # A class with no rows stays below the mean of the others' logits, and so below the largest.
    weight, bias = slopes.new_zeros(len(seen), len(centre)), offsets.new_full(seen.shape, -math.log1p(counts.sum()))
    weight[seen], bias[seen] = slopes - slopes.mean(0), offsets - offsets.mean()
    weight = weight.float()
    return weight, (bias - bias.mean() - weight.double() @ centre).float()


def _units(variances: Tensor, centre: Tensor) -> Tensor:
    """Returns each column's spread, or ones for wide features that no few columns dominate, as in an embedding."""
    if len(variances) >= _FEWEST_FOR_ONE_UNIT and variances.median() > _DOMINATED * variances.mean():
        return torch.ones_like(centre)
    spreads = variances.sqrt()
    return spreads.where(spreads > 1e-12 * centre.abs(), math.inf)  # a constant column is not read


def _whitening(moments: ClassMoments, units: Tensor, ridge: float, floor: float) -> tuple[Tensor, Tensor]:
    """Returns the matrix that whitens the regularised covariance, and a whitened row's mean squared deviation."""
    rows = int(moments.counts.sum())
    freedom = max(rows - int(moments.counts.count_nonzero()), 1)
    covariance = moments.covariance * (rows / freedom) / units / units[:, None]
    variances, directions = torch.linalg.eigh(covariance)
    variances = variances.lerp(variances.mean(), oracle_shrinkage(covariance, freedom))
    padded = variances + (max(ridge * float(covariance.trace()) / freedom, floor) or 1)
    return directions * padded.rsqrt() / units[:, None], (variances / padded).sum()


def _shrunk(means: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the centred means and their expected squared errors, after empirical Bayes shrinkage towards 0."""
    spread = means.square().sum(1).mean()
    signal = torch.maximum(spread - errors.mean(), _LEAST_SIGNAL * spread)
    kept = (signal / (signal + errors)).where(errors > 0, 1)
    return means * kept[:, None], errors * kept


def _neighbour_distance(means: Tensor) -> float:
    """Returns the median squared distance from a class's mean to the nearest other, or 0 for a single class."""
    if len(means) == 1:
        return 0
    # A sample keeps the cost linear in the classes. It goes by length, so that their numbering does not matter.
    sample = means[means.norm(dim=1).argsort()[:: math.ceil(len(means) / _SAMPLED_CLASSES)]]
    return float(torch.cdist(sample, means).topk(2, largest=False).values[:, 1].median()) ** 2
