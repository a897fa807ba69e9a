"""OpenMax moves part of each top logit to an unknown class, by how unusual the logits are for that class."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajkern.core.activations import Activations
from trajkern.core.checks import check_count, check_finite, warn_small_data
from trajkern.detectors.framework import Batch, Component, Fitting, register, stored, uses
from trajkern.detectors.methods.softmax import ComparesClasses
from trajkern.detectors.statistics.moments import sum_by_class
from trajkern.io.store import ActivationStore

_SHIFT = 10_000
"""As in libMR, a tail is moved to begin here before a Weibull distribution is fitted to it."""
_LOG_SHAPES, _BISECTIONS = (-10.0, 30.0), 45


class LogitDistances(Component, kind="logit-distances"):
    """This component evaluates to the (N, C) distances from the logits to each class's mean logits."""

    needs = ("logits", "labels")

    euclidean_share: float

    means: Tensor = stored()

    def start(self, fitting: Fitting) -> None:
        (columns,) = fitting.layout["logits"]
        self._rows = ActivationStore()  # their distances need the means, which only the whole stream gives
        self._sums = torch.zeros(columns, columns, dtype=torch.float64, device=fitting.device)
        self._counts = torch.zeros(columns, dtype=torch.int64, device=fitting.device)

    def update(self, batch: Batch) -> None:
        labels = batch.label_columns(len(self._counts))
        self._rows.add(Activations(logits=batch.logits, labels=labels))
        sum_by_class(self._sums, labels, batch.logits.double())
        self._counts += labels.bincount(minlength=len(self._counts))

    def finish(self, fitting: Fitting) -> None:
        self.means, labels, distances = self._sums / self._counts.clamp_min(1)[:, None], [], []
        for rows in (Batch(chunk.to(fitting.device)) for chunk in self._rows):
            labels.append(rows.label_columns(len(self.means)))
            logits, means = rows.logits.double(), self.means[labels[-1]]
            distances.append(self._mixed((logits * means).sum(1), logits.norm(dim=1), means.norm(dim=1)))
        descending, order = torch.cat(distances).sort(descending=True, stable=True)
        self._distances = descending[torch.cat(labels)[order].argsort(stable=True)]
        if missing := int((self._counts == 0).sum()):
            warn_small_data(f"{missing} logits have no training row, so openmax counts their classes as unknown")

    def tails(self, size: int) -> tuple[Tensor, Tensor]:
        """Returns the largest training distances of each class, and which of those (C, size) places hold one."""
        ranks = torch.arange(min(size, int(self._counts.max())), device=self._counts.device)
        places = (self._counts.cumsum(0) - self._counts)[:, None] + ranks
        return self._distances[places.clamp_max(len(self._distances) - 1)], ranks < self._counts[:, None]

    def evaluate(self, batch: Batch) -> Tensor:
        logits = batch.logits.double()
        return self._mixed(logits @ self.means.T, logits.norm(dim=1, keepdim=True), self.means.norm(dim=1))

    def _mixed(self, products: Tensor, lengths: Tensor, mean_lengths: Tensor) -> Tensor:
        euclidean = (lengths.square() + mean_lengths.square() - 2 * products).relu().sqrt()
        if self.euclidean_share == 1:
            return euclidean
        cosines = products / (lengths * mean_lengths).clamp_min(1e-30)
        return self.euclidean_share * euclidean + (1 - self.euclidean_share) * (1 - cosines)


@register("openmax")
class OpenMax(ComparesClasses):
    """Scores minus the probability of an unknown class, whose logit is taken from the largest ones.

    Args:
        tail_size: How many of each class's largest training distances its Weibull distribution is fitted to.
        top_m: How many of the largest logits give up a part. It is the paper's α.
        euclidean_share: The share of the Euclidean distance. The rest is the cosine distance.
    """

    grid = {"tail_size": (10, 20, 30, 40, 50), "top_m": (1, 3, 5, 10, 15, 20)}

    tail_size: int = 25
    top_m: int = 10
    euclidean_share: float = 1.0

    distances: LogitDistances = uses(lambda self: LogitDistances(euclidean_share=self.euclidean_share))
    weibulls: Tensor = stored()
    """Its rows are where each class's tail begins, the shape k, and k·log(scale / shift)."""
    known: Tensor = stored()

    def check_settings(self) -> None:
        check_count("tail_size", self.tail_size)
        check_count("top_m", self.top_m)
        check_finite("euclidean_share", self.euclidean_share)
        if not 0 <= self.euclidean_share <= 1:
            raise ValueError(f"euclidean_share must be from 0 to 1, not {self.euclidean_share}")

    def finish(self, fitting: Fitting) -> None:
        tails, present = self.distances.tails(self.tail_size)
        self.known = present[:, 0].clone()
        present[:, 0] = True  # a class without rows gets a distribution too, which is never read
        starts = tails.where(present, math.inf).amin(1)
        logs = ((tails - starts[:, None]) / _SHIFT).log1p().where(present, 0)
        self.weibulls = torch.stack([starts, *_weibulls(logs, present)])

    def evaluate(self, batch: Batch) -> Tensor:
        count = min(self.top_m, len(self.known))
        top, classes = batch.logits.topk(count)
        starts, shapes, offsets = self.weibulls[:, classes]
        logs = ((batch[self.distances].gather(1, classes) - starts) / _SHIFT).clamp_min(-1).log1p()
        unusual = (1 - (-(shapes * logs - offsets).exp()).exp()).where(self.known[classes], 1)
        moved = top * unusual * torch.arange(count, 0, -1, device=top.device) / count
        revised = pad(batch.logits.double().scatter(1, classes, top - moved), (1, 0))
        revised[:, 0] = moved.sum(1)
        return -revised.softmax(1)[:, 0]


def _weibulls(logs: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum-likelihood shape k and k·log(scale) of each row, from the logs of its values."""
    counts = present.sum(1)
    mean, absent = logs.sum(1) / counts, present.to(logs.dtype).log()
    log_shapes, step = torch.full_like(mean, sum(_LOG_SHAPES) / 2), (_LOG_SHAPES[1] - _LOG_SHAPES[0]) / 2
    for _ in range(_BISECTIONS):  # the likelihood's slope falls with k, and is 0 at its peak
        shapes, step = log_shapes.exp(), step / 2
        slopes = 1 / shapes + mean - ((shapes[:, None] * logs + absent).softmax(1) * logs).sum(1)
        log_shapes = log_shapes + step * slopes.sign()
    shapes = log_shapes.exp()
    return shapes, (shapes[:, None] * logs + absent).logsumexp(1) - counts.to(logs.dtype).log()
