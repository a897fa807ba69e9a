"""NNGuide weighs the energy by the similarity to confident training features nearby."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_fraction, warn_unsuitable, within
from trajkern.core.sampling import Thinning
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import energy
from trajkern.ops import KnnBank


class GuideBank(Component, kind="guide-bank"):
    """This component holds a stratified sample of the rows energy·unit(h), and finds their largest inner products.

    One more column gives all rows the same length, which makes the largest products the nearest neighbours.
    """

    needs = ("features", "logits")

    fraction: float

    op: KnnBank = stored()
    length: float = stored()

    def check_settings(self) -> None:
        check_fraction("fraction", self.fraction)

    def start(self, fitting: Fitting) -> None:
        self._sample = Thinning(self.fraction, (fitting.seed, SeedStream.NNGUIDE_SAMPLE))

    def update(self, batch: Batch) -> None:
        self._sample.add(Activations(batch.features, batch.logits, labels=batch.classes))

    def finish(self, fitting: Fitting) -> None:
        sample = Batch(self._sample.result())
        energies = energy(sample.logits)[:, None]
        if energies.median() < 0:
            warn_unsuitable("most energies are negative, so nnguide's product of them ranks inputs backwards")
        self.length = float(energies.abs().max()) or 1.0
        rows = (energies / self.length * sample.unit_features).float()
        self.op = KnnBank(torch.cat([rows, (1 - rows.square().sum(1, keepdim=True)).relu().sqrt()], 1)).pack()

    def mean_products(self, batch: Batch, k: int) -> Tensor:
        """Returns the mean of each row's k largest products. One search serves every k that was announced."""
        queries, most = batch.unit_features.float(), max([k, *batch.requests[self]])
        distances = batch.once((self, most), lambda: self.op.topk(pad(queries, (0, 1)), most)[0])
        return self.length / 2 * (1 + queries.square().sum(1) - distances[:, :k].mean(1))


@register("nnguide")
class NnGuide(Detector):
    """Scores the energy, times the mean of the k largest energy-weighted similarities to training features.

    Args:
        k: How many similarities count. None means 100, or all of a smaller bank.
        fraction: The share of the training rows that the bank keeps.
    """

    k: int | None = None
    fraction: float = 0.01

    bank: GuideBank = uses(lambda self: GuideBank(fraction=self.fraction))
    neighbours: int = stored()

    def check_settings(self) -> None:
        check_count("k", self.k, allow_none=True)

    def finish(self, fitting: Fitting) -> None:
        what = f"rows in the bank, which holds a fraction {self.fraction:g} of train"
        self.neighbours = within("k", self.k, 100, len(self.bank.op), what)

    def announce(self, batch: Batch) -> None:
        batch.requests[self.bank].add(self.neighbours)

    def evaluate(self, batch: Batch) -> Tensor:
        return energy(batch.logits) * self.bank.mean_products(batch, self.neighbours)
