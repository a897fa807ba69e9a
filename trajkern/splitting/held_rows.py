"""Keeps a bounded sample of held-out rows, in which every part of the training data has its own share."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations


@dataclass(frozen=True)
class HeldRows:
    """These rows are held out of a fit, and are a sample of all the data that it was given.

    Attributes:
        rows: The rows, on the CPU, with the `label_codes` as their labels.
        share: How many rows are held for each row of training data.
        total: The number of training rows that they stand for, held out or not.
        missing: How many of those no held row stands for.
    """

    rows: Activations
    share: float
    total: int
    missing: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.share < math.inf and isinstance(self.total, int) and 0 <= self.missing <= self.total):
            raise ValueError(f"held-out rows cannot be a share {self.share!r} of {self.total!r} rows")

    @staticmethod
    def of(chunks: Sequence[Activations], total: int) -> "HeldRows":
        """Returns rows that stand for `total` training rows. The chunks' labels are already codes."""
        rows = Activations.concatenate(chunks)
        return HeldRows(rows, len(rows) / max(total, 1), total)

    def at_most(self, count: int, random: np.random.Generator) -> "HeldRows":
        """Returns a sample of at most `count` of the rows."""
        return self if len(self.rows) <= count else self.thinned(self.share * count / len(self.rows), random)

    def thinned(self, share: float, random: np.random.Generator) -> "HeldRows":
        """Returns a sample with a lower share, by class. Every row has the same chance, however few there are."""
        if share >= self.share or not len(self.rows):
            return replace(self, share=min(share, self.share))
        order = np.lexsort((random.random(len(self.rows)), np.asarray(self.rows.labels)))
        steps = np.floor(random.random() + np.arange(len(order) + 1) * (share / self.share))
        return replace(self, rows=self.rows[np.sort(order[np.diff(steps) > 0])], share=share)

    def joined(self, new: "HeldRows", most: int, tolerance: float, random: np.random.Generator) -> "HeldRows":
        """Returns at most `most` rows that stand for both parts, by thinning the part with the larger share.

        These rows are not thinned to match a few new ones, as long as at most `tolerance` of all is then missing.
        """
        total, missing = self.total + new.total, self.missing + new.missing
        share = min(self.share, most / total)
        shortfall = new.total * max(0, 1 - new.share / share) if share else 0
        if missing + shortfall <= tolerance * total:
            missing += shortfall
        else:
            share = min(share, new.share)
        rows = Activations.concatenate([self.thinned(share, random).rows, new.thinned(share, random).rows])
        return HeldRows(rows, share, total, missing).at_most(most, random)


def label_codes(rows: Activations) -> Tensor:
    """Returns an integer for each row's label, which is the same in every process and every release."""
    if isinstance(rows.labels, Tensor):
        return rows.labels.to("cpu", copy=True)
    return torch.from_numpy(codes_of(labels_of(rows)))


def codes_of(labels: Iterable[Any]) -> np.ndarray:
    return np.array(
        [x if type(x) is int and abs(x) < 2**63 else zlib.crc32(ascii(x).encode()) for x in labels], np.int64
    )


def labels_of(rows: Activations) -> list[Any]:
    return [None] * len(rows) if rows.labels is None else rows.labels.tolist()


def round_at_random(count: float, random: np.random.Generator) -> int:
    """Rounds up or down so that the mean is `count`. A fixed rule could fall in step with the order of the data."""
    return math.floor(count + random.random())
