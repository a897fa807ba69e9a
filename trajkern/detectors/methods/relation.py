"""The neural relation graph sums an input's likeness to the training rows, in features and in predictions."""

import torch
from torch import Tensor

from trajkern.core.checks import check_positive, warn_unsuitable
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses

_LEAST_EDGE = 0.03
_LEAST_PROBABILITY = 1e-15
"""Smaller probabilities add nothing, and their products would be denormal numbers, which are slow."""
_MOST_EDGES = 1 << 21


class RelationBank(Component, kind="relation-bank"):
    """This component holds the unit features and the softmax of every training row, in the chunks that they came in."""

    needs = ("features", "logits")

    features: list[Tensor] = stored()
    probabilities: list[Tensor] = stored()

    def start(self, fitting: Fitting) -> None:
        self.features, self.probabilities = [], []

    def update(self, batch: Batch) -> None:
        self.features.append(batch.unit_features.float().contiguous())
        self.probabilities.append(_probabilities(batch))

    def edge_sums(self, batch: Batch, power: float) -> Tensor:
        """Returns the sum of each row's edges, raised to `power`. One pass serves every power that was announced."""
        powers = sorted({power, *batch.requests[self]})
        return batch.once((self, *powers), lambda: self._sums(batch, powers))[:, powers.index(power)]

    def _sums(self, batch: Batch, powers: list[float]) -> Tensor:
        queries, predicted = batch.unit_features.float(), _probabilities(batch)
        rows = _MOST_EDGES if torch.compiler.is_compiling() else max(1, _MOST_EDGES // max(1, len(queries)))
        sums = queries.new_zeros(queries.shape[0], len(powers))
        for chunk, chunk_probabilities in zip(self.features, self.probabilities, strict=True):
            for features, probabilities in zip(chunk.split(rows), chunk_probabilities.split(rows), strict=True):
                edges = torch.threshold_((queries @ features.T).mul_(predicted @ probabilities.T), _LEAST_EDGE, 0)
                sums = sums + torch.stack([(edges if each == 1 else edges.pow(each)).sum(1) for each in powers], 1)
        return sums


def _probabilities(batch: Batch) -> Tensor:
    return torch.threshold_(batch.logits.softmax(1).float().contiguous(), _LEAST_PROBABILITY, 0)


@register("relation")
class Relation(Detector):
    """Scores Σ k^power over the training rows whose k, the features' cosine times the softmaxes' product, exceeds 0.03.

    Args:
        power: A larger one favours the most alike rows.
    """

    grid = {"power": (1, 2, 4, 6, 8)}

    power: float = 1.0

    bank: RelationBank = uses(lambda _: RelationBank())

    def check_settings(self) -> None:
        check_positive("power", self.power)

    def finish(self, fitting: Fitting) -> None:
        # A row's edge to itself is the square of its softmax's length.
        if self.bank.probabilities[0].square().sum(1).median() <= _LEAST_EDGE:
            warn_unsuitable("the softmax is too flat for rows to be related, so relation scores most inputs 0")

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.power)

    def evaluate(self, batch: Batch) -> Tensor:
        return self.bank.edge_sums(batch, self.power)
