"""Kernel PCA scores the reconstruction error of the features under a cosine or a cosine-Gaussian kernel."""

import math

import numpy as np
import torch
from torch import Tensor

from trajkern.core.checks import check_choice, check_count, check_positive, warn_small_data
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.statistics.moments import ClassMoments

_DEFAULT_EXPLAINED = {"cop": 0.99, "corp": 0.5}
_LEAST_VARIANCE = 1e-12
"""The mapped rows have a length of about 1, so a smaller variance is only their rounding."""


class KernelAxes(Component, kind="kernel-axes"):
    """This component maps the features for a kernel, finds their principal axes, and evaluates to the centred rows.

    Without `gamma` the map is unit(h). With it, the map is `size` random Fourier features of unit(h).
    """

    needs = ("features",)

    gamma: float | None = None
    size: int | None = None

    waves: tuple[Tensor, Tensor] | None = stored()
    """These are the frequencies and the phases of the Fourier features."""
    mean: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        (inputs,), self.waves = fitting.layout["features"], None
        if self.gamma is not None and self.size is not None:
            random = np.random.default_rng((fitting.seed, SeedStream.FOURIER_FEATURES))
            frequencies = math.sqrt(2 * self.gamma) * random.standard_normal((inputs, self.size), np.float32)
            phases = 2 * math.pi * random.random(self.size, np.float32)
            self.waves = torch.from_numpy(frequencies).to(fitting.device), torch.from_numpy(phases).to(fitting.device)
        self._moments = ClassMoments(self.size or inputs, fitting.device)

    def update(self, batch: Batch) -> None:
        self._moments.add(self._mapped(batch), torch.zeros_like(batch.classes))

    def finish(self, fitting: Fitting) -> None:
        (mean,), covariance = self._moments.finish()
        self.mean, self._spectrum = mean.float(), torch.linalg.eigh(covariance)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Returns the variances and their axes, the largest first. It works only during the fit."""
        return self._spectrum.eigenvalues.flip(0), self._spectrum.eigenvectors.flip(1)

    def evaluate(self, batch: Batch) -> Tensor:
        return self._mapped(batch) - self.mean

    def _mapped(self, batch: Batch) -> Tensor:
        rows = batch.unit_features.float()
        if self.waves is None:
            return rows
        frequencies, phases = self.waves
        return math.sqrt(2 / len(phases)) * torch.addmm(phases, rows, frequencies).cos()


@register("kernel-pca")
class KernelPca(Detector):
    """Scores minus the distance of the mapped features from their principal subspace.

    Args:
        variant: "cop" maps the features to unit length, and "corp" then takes random Fourier features of them.
        explained: The share of the variance that the subspace explains. None means 0.99 for "cop" and 0.5 for "corp".
        gamma: For "corp", the γ of the Gaussian kernel exp(−γ·‖x − y‖²).
        fourier_features: For "corp", how many Fourier features approximate that kernel.
    """

    grid = {"explained": (0.5, 0.7, 0.9, 0.99)}

    variant: str = "cop"
    explained: float | None = None
    gamma: float = 3.0
    fourier_features: int = 4096

    axes: KernelAxes = uses(
        lambda self: KernelAxes() if self.variant == "cop" else KernelAxes(gamma=self.gamma, size=self.fourier_features)
    )
    basis: Tensor = stored()
    """This spans the principal subspace or its complement, whichever is cheaper to apply."""
    is_complement: bool = stored()

    def check_settings(self) -> None:
        check_choice("variant", self.variant, ("cop", "corp"))
        check_positive("gamma", self.gamma)
        check_count("fourier_features", self.fourier_features)
        if self.explained is not None:
            check_positive("explained", self.explained)
            if self.explained >= 1:
                raise ValueError(f"explained is a share below 1, such as 0.9, not {self.explained!r}")

    def finish(self, fitting: Fitting) -> None:
        variances, axes = self.axes.spectrum()
        wanted = (self.explained or _DEFAULT_EXPLAINED[self.variant]) * variances.sum()
        dim, rank = int((variances.cumsum(0) < wanted).sum()) + 1, int((variances > _LEAST_VARIANCE).sum())
        if dim >= rank:
            dim = max(rank - 1, 0)
            warn_small_data(f"kernel-pca keeps at most {dim} axes, as all {rank} of the data would leave no error")
        self.is_complement = dim == 0 or len(axes) - dim <= 2 * dim
        self.basis = (axes[:, dim:] if self.is_complement else axes[:, :dim]).float().contiguous()

    def evaluate(self, batch: Batch) -> Tensor:
        offsets = batch[self.axes]
        along = offsets @ self.basis
        return -(along if self.is_complement else offsets.addmm(along, self.basis.T, alpha=-1)).norm(dim=1)
