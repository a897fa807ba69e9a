"""ActSub splits the features into the part that decides the logits and the rest, and scores each in its own way."""

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_fraction, check_percentile, check_positive, warn_unsuitable, within
from trajkern.core.sampling import Thinning
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework import Batch, Component, Detector, Fitting, register, stored, uses
from trajkern.detectors.methods.shaping import count_above, sum_ratio
from trajkern.detectors.methods.softmax import energy
from trajkern.detectors.statistics.head import LinearHead
from trajkern.ops import KnnBank

_HEAD_ROUNDING = 16 * torch.finfo(torch.float32).eps
_LEAST_DISTANCE = 1e-6
"""A smaller cosine distance is only rounding, and one of 0 would give an infinite score."""


class Subspaces(Component, kind="activation-subspaces"):
    """This component evaluates to the features' decisive part, along the head's leading singular vectors, and the rest.

    It keeps the rest of a stratified sample of the training rows in a bank.
    """

    fraction: float

    head: LinearHead = uses(lambda _: LinearHead())
    basis: Tensor = stored()
    op: KnnBank = stored()

    def check_settings(self) -> None:
        check_fraction("fraction", self.fraction)

    def start(self, fitting: Fitting) -> None:
        self._sample = Thinning(self.fraction, (fitting.seed, SeedStream.ACTSUB_SAMPLE))

    def update(self, batch: Batch) -> None:
        self._sample.add(Activations(batch.features, labels=batch.classes))

    def finish(self, fitting: Fitting) -> None:
        sample = Batch(self._sample.result())
        _, values, axes = torch.linalg.svd(self.head.weight.double(), full_matrices=False)
        # Beyond the head's rank, the singular vectors are an arbitrary basis of what it ignores.
        axes = axes[: max(1, int((values > _HEAD_ROUNDING * values[0]).sum()))].T
        gaps = sum(_length_gaps(rows.double(), axes) for rows in sample.features.split(2048))
        self.basis = axes[:, : int(torch.as_tensor(gaps).abs().argmin()) + 1].float().contiguous()
        self.op = KnnBank(sample[self][1], "cosine").pack()

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        decisive = batch.features.float() @ self.basis @ self.basis.T
        return decisive, batch.features.float() - decisive

    def mean_distances(self, batch: Batch, k: int) -> Tensor:
        """Returns 1 minus the mean of each row's k largest cosines with the bank."""
        return batch.once((self, k), lambda: self.op.topk(batch[self][1], k)[0].mean(1))


def _length_gaps(rows: Tensor, axes: Tensor) -> Tensor:
    """Returns, for each number of leading axes, the sum over the rows of the length along them minus that across."""
    along = (rows @ axes).square().cumsum(1)
    return (along.sqrt() - (rows.square().sum(1, keepdim=True) - along).relu().sqrt()).sum(0)


@register("actsub")
class ActSub(Detector):
    """Scores SCALE's energy of the features' decisive part, times a power of the rest's similarity to training rows.

    Args:
        percentile: SCALE's percentile.
        exponent: The power λ of the similarity −log(1 − c), for c the mean of the k largest cosines.
        k: How many cosines count. None means 10, or all of a smaller bank.
        fraction: The share of the training rows that the bank keeps.
    """

    grid = {"percentile": (85, 90, 92.5, 95, 97.5), "exponent": (0.5, 1, 1.5, 2)}

    percentile: float = 95.0
    exponent: float = 2.0
    k: int | None = None
    fraction: float = 0.1

    subspaces: Subspaces = uses(lambda self: Subspaces(fraction=self.fraction))
    neighbours: int = stored()

    def check_settings(self) -> None:
        check_percentile("percentile", self.percentile)
        check_positive("exponent", self.exponent)
        check_count("k", self.k, allow_none=True)

    def finish(self, fitting: Fitting) -> None:
        what = f"rows in the bank, which holds a fraction {self.fraction:g} of train"
        self.neighbours = within("k", self.k, 10, len(self.subspaces.op), what)
        if self._energies(fitting.sample).median() < 0:
            warn_unsuitable("most energies are negative, so actsub counts a likeness to training rows against an input")

    def evaluate(self, batch: Batch) -> Tensor:
        distances = self.subspaces.mean_distances(batch, self.neighbours).clamp(_LEAST_DISTANCE, 1.0)
        return self._energies(batch) * distances.log().abs().pow(self.exponent)

    def _energies(self, batch: Batch) -> Tensor:
        decisive = batch[self.subspaces][0]
        kept = max(1, count_above(self.percentile, decisive.shape[1]))
        ratio = sum_ratio(decisive.sum(1, keepdim=True), decisive.topk(kept).values.sum(1, keepdim=True))
        return energy(self.subspaces.head(decisive * ratio.exp()))
