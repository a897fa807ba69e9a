"""CORE adds to the energy how well the features match their class in the directions that its logit ignores."""

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import warn_small_data
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored, uses
from trajkern.detectors.framework.standardise import z_score
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.detectors.statistics.moments import sum_by_class
from trajkern.io.store import ActivationStore
from trajkern.trajectory import unit

_LEAST_RESIDUAL = 1e-8
_ROUNDING = 1e-6


@register("core")
class OrthogonalResidual(Detector):
    """Scores the mean of two z-scores: of the energy, and of the residual's cosine with its class's mean residual.

    The residual is the part of the features that is orthogonal to the predicted class's weights. It has no settings.
    """

    needs = ("features", "logits", "labels")

    head: LinearHead = uses(lambda _: LinearHead())
    directions: Tensor = stored()
    """Each row is a class's mean residual at unit length, or 0 if the class had no correctly classified row."""
    moments: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        self._rows = ActivationStore()  # the cosines need the mean residuals, which only the whole stream gives
        self._labels: list[Tensor] = []
        self._winners: list[Tensor] = []
        self._energies: list[Tensor] = []

    def update(self, batch: Batch) -> None:
        self._rows.add(Activations(batch.features))
        self._labels.append(batch.label_columns(batch.logits.shape[1]).clone())
        self._winners.append(batch.logits.argmax(1))
        self._energies.append(energy(batch.logits).float())

    def finish(self, fitting: Fitting) -> None:
        self.head.check_columns(fitting)
        counted = self._counted(torch.cat(self._labels), torch.cat(self._winners))
        sums = torch.zeros_like(self.head.weight, dtype=torch.float64)
        masks = counted.split([len(winners) for winners in self._winners])
        for chunk, winners, mask in zip(self._rows, self._winners, masks, strict=True):
            sum_by_class(sums, winners[mask], Batch(chunk).features.to(sums)[mask])
        self.directions = unit(_rejection(sums, self.head.weight.double())).float()
        chunks = zip(self._rows, self._winners, strict=True)
        cosines = [self._cosines(Batch(chunk).features.to(sums.device), winners) for chunk, winners in chunks]
        terms = torch.stack([torch.cat(self._energies), torch.cat(cosines)], 1)[counted].double()
        mean, spread = terms.mean(0), terms.std(0, correction=int(len(terms) > 1))
        self.moments = torch.stack([mean, spread.where(spread > _ROUNDING * mean.abs(), 1)]).float()

    def evaluate(self, batch: Batch) -> Tensor:
        cosines = self._cosines(batch.features, batch.logits.argmax(1))
        return z_score(torch.stack([energy(batch.logits).float(), cosines], 1), self.moments).mean(1)

    def _counted(self, labels: Tensor, winners: Tensor) -> Tensor:
        """Returns a mask of the training rows that set the means and the moments."""
        correct = labels == winners
        if correct.sum() < 2:
            warn_small_data("under two rows are correctly classified, so core counts every row as its predicted class")
            return torch.ones_like(correct)
        if count := len(labels.unique()) - len(labels[correct].unique()):
            warn_small_data(f"{count} classes have no correctly classified row, so core gives their inputs low scores")
        return correct

    def _cosines(self, features: Tensor, winners: Tensor) -> Tensor:
        residuals = _rejection(features.float(), self.head.weight[winners])
        cosines = (unit(residuals) * self.directions[winners]).sum(1)
        return cosines.where(residuals.norm(dim=1) >= _LEAST_RESIDUAL, 1)


def _rejection(rows: Tensor, axes: Tensor) -> Tensor:
    """Returns each row without its part along the same row of `axes`."""
    axes = unit(axes)
    return rows - (rows * axes).sum(1, keepdim=True) * axes
