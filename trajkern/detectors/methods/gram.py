"""GRAM compares the Gram matrices of each block's feature maps with those seen in training."""

import math

import torch
from torch import Tensor

from trajkern.core.checks import check_count
from trajkern.detectors.framework import Batch, Fitting, register, stored
from trajkern.detectors.methods.maps import MapDetector
from trajkern.detectors.methods.softmax import best_known, max_softmax
from trajkern.models.readings import GramSums

_MAX_ORDERS = 1000
"""Each order costs a pass over every map, and a file can declare any number."""


@register("gram")
class Gram(MapDetector):
    """Scores minus how far the row sums of each block's Gram matrices leave the predicted class's training range.

    Args:
        orders: The maps are raised to each power from 1 up to this.
    """

    needs = ("logits", "labels", "val")

    orders: int = 5

    known: Tensor = stored()
    """This marks the classes that had training rows. Only those have bounds."""
    lows: list[Tensor] = stored()
    highs: list[Tensor] = stored()
    normalisers: Tensor = stored()

    @property
    def reading(self) -> GramSums:
        return GramSums(self.orders)

    def check_settings(self) -> None:
        check_count("orders", self.orders)
        if self.orders > _MAX_ORDERS:
            raise ValueError(f"orders = {self.orders} is over the limit of {_MAX_ORDERS:,}")

    def start(self, fitting: Fitting) -> None:
        self._columns = torch.zeros(0, dtype=torch.int64, device=fitting.device)  # of the classes, as they appeared
        self.lows = [summary[:0] for summary in self.summaries(fitting.sample)]
        self.highs = list(self.lows)

    def update(self, batch: Batch) -> None:
        if (new := int(batch.classes.max()) + 1 - len(self._columns)) > 0:
            self._columns = torch.cat([self._columns, self._columns.new_zeros(new)])
            self.lows = [torch.cat([low, low.new_full((new, low.shape[1]), math.inf)]) for low in self.lows]
            self.highs = [torch.cat([high, high.new_full((new, high.shape[1]), -math.inf)]) for high in self.highs]
        self._columns[batch.classes] = batch.label_columns(batch.logits.shape[1])
        for summary, low, high in zip(self.summaries(batch), self.lows, self.highs, strict=True):
            classes = batch.classes[:, None].expand_as(summary)
            low.scatter_reduce_(0, classes, summary, "amin")
            high.scatter_reduce_(0, classes, summary, "amax")

    def finish(self, fitting: Fitting) -> None:
        val, order = fitting.val, self._columns.argsort()
        self.lows, self.highs = [low[order] for low in self.lows], [high[order] for high in self.highs]
        self.known = torch.isin(torch.arange(val.logits.shape[1], device=fitting.device), self._columns)
        columns = best_known(val.logits, self.known)
        if val.acts.labels is not None:
            labels = val.label_columns(len(self.known), allow_unknown=True)
            columns = labels.where((labels >= 0) & self.known[labels], columns)
        means = self._deviations(val, columns).mean(0)
        self.normalisers = means.where(means > 0, 1)

    def evaluate(self, batch: Batch) -> Tensor:
        deviations = self._deviations(batch, best_known(batch.logits, self.known))
        return -(deviations / self.normalisers).sum(1) / max_softmax(batch.logits).float()

    def _deviations(self, batch: Batch, columns: Tensor) -> Tensor:
        rows = self.known.long().cumsum(0)[columns] - 1
        return torch.stack(
            [
                (_excess(low[rows] - summary, low[rows]) + _excess(summary - high[rows], high[rows])).sum(1)
                for summary, low, high in zip(self.summaries(batch), self.lows, self.highs, strict=True)
            ],
            1,
        )


def _excess(beyond: Tensor, bound: Tensor) -> Tensor:
    return beyond.relu() / (bound + 1e-6).abs().clamp_min(1e-12)
