"""X-Mahalanobis applies the Mahalanobis distance to a weighted mix of every block's state."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from trajkern.core.activations import Activations
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored
from trajkern.detectors.statistics.gaussians import factor
from trajkern.detectors.statistics.moments import ClassMoments, RowMean
from trajkern.io.store import ActivationStore
from trajkern.ops import Mahalanobis
from trajkern.trajectory import project_path, unit
from trajkern.trajectory.projections import path_shape, random_projections

_PROJECTED_WIDTH = 512


@register("xmds")
class XMahalanobis(Detector):
    """Scores `mds` of Σ_l a_l·unit(LN(state_l)), where a_l is block l's share of the variance. It has no settings."""

    needs = ("states", "labels")

    projections: list[Tensor] = stored()
    norm: list[Tensor | None] | None = stored()
    """These are the final LayerNorm's weight and bias, or None if it does not apply to these states."""
    norm_eps: float = stored()
    layer_weights: Tensor = stored()
    op: Mahalanobis = stored()

    def start(self, fitting: Fitting) -> None:
        widths, norm = fitting.layout["states"], fitting.final_norm
        self.projections = [p.to(fitting.device) for p in random_projections(widths, _PROJECTED_WIDTH, fitting.seed)]
        self.norm, self.norm_eps = None, 0.0
        if norm is not None and all((width,) == tuple(norm.normalized_shape) for width in widths):
            parameters = (norm.weight, norm.bias)
            self.norm = [
                p if p is None else p.detach().to(fitting.device, torch.float32, copy=True) for p in parameters
            ]
            self.norm_eps = norm.eps
        # The mix needs weights that only the whole stream gives, so the paths wait for them.
        self._paths = ActivationStore()
        self._mean = RowMean(path_shape(widths, self.projections), fitting.device)

    def update(self, batch: Batch) -> None:
        path = self._path(batch)
        self._mean.add(path.double())
        self._paths.add(Activations(features=path.flatten(1), labels=batch.classes))

    def finish(self, fitting: Fitting) -> None:
        mean = self._mean.finish()
        variances = (1 - mean.square().sum(1)).clamp_min(1e-12)
        self.layer_weights = (variances / variances.sum()).float()[:, None]
        moments = ClassMoments(mean.shape[1], fitting.device)
        for chunk in self._paths:
            path = Batch(chunk).features.to(fitting.device).unflatten(1, mean.shape)
            moments.add(self._mix(path), torch.as_tensor(chunk.labels, device=fitting.device))
        self.op = factor(moments, fitting)

    def evaluate(self, batch: Batch) -> Tensor:
        return -self.op.nearest(self._mix(self._path(batch)))[0]

    def _path(self, batch: Batch) -> Tensor:
        path = project_path(batch.states, self.projections, unit_states=False)
        if self.norm is not None:
            path = layer_norm(path, path.shape[2:], self.norm[0], self.norm[1], self.norm_eps)
        return unit(path)

    def _mix(self, path: Tensor) -> Tensor:
        return (path * self.layer_weights).sum(1)
