"""Turns vectors into the float32 points whose Euclidean distances an audit compares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trajkern.ops import KnnBank

_FEWEST_FOR_DIRECTIONS = 32
"""Narrower vectors keep their length, as they do in the default detector."""
_CHUNK_VALUES = 1 << 19
_SAMPLE_ROWS = 2048
_FARTHEST = 1e15
"""Beyond this, a squared distance would overflow."""


def sample_of(count: int, most: int, seed: int = 0) -> Tensor:
    """Returns at most `most` of the numbers below `count`, in order. They are the same in every run."""
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False)))


@dataclass(frozen=True)
class Points:
    """Indexing gives the points of some rows. They are made when asked for, so the vectors are never copied whole.

    With a `centre`, a point is its vector's offset in units of `scale`. Without one, it is the vector's direction.
    """

    vectors: Tensor
    centre: Tensor | None = None
    scale: float = 1.0

    @staticmethod
    def of(vectors: Tensor, metric: str | None) -> "Points":
        if metric not in (None, "cosine", "l2"):
            raise ValueError(f"metric must be 'cosine', 'l2' or None, not {metric!r}")
        if metric == "cosine" or (metric is None and vectors.shape[1] >= _FEWEST_FOR_DIRECTIONS):
            return Points(vectors)
        sample = Points(vectors)._read(sample_of(len(vectors), _SAMPLE_ROWS))
        sample = sample[sample.isfinite().all(1)]
        centre = sample.median(0).values if len(sample) else sample.sum(0)
        offsets = (sample - centre).abs().amax(1)
        return Points(vectors, centre, float(offsets[offsets > 0].median()) if offsets.any() else 1.0)

    @property
    def are_directions(self) -> bool:
        return self.centre is None

    @property
    def are_wide(self) -> bool:
        return self.vectors.shape[1] >= _FEWEST_FOR_DIRECTIONS

    def like(self, vectors: Tensor) -> "Points":
        """Returns other vectors as points of the same space."""
        return replace(self, vectors=vectors.to(self.vectors.device))

    def __getitem__(self, rows: Tensor) -> Tensor:
        values = self._read(rows)
        if self.centre is not None:
            return values.sub_(self.centre).div_(self.scale).clamp_(-_FARTHEST, _FARTHEST).float()
        values /= values.abs().amax(1, keepdim=True)  # so that no square overflows or underflows
        return values.div_(values.norm(dim=1, keepdim=True)).float()

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Splits row numbers into runs whose points stay in the cache."""
        return rows.split(max(1, _CHUNK_VALUES // self.vectors.shape[1]))

    def chunks(self, rows: Tensor) -> Iterator[Tensor]:
        return (self[part] for part in self.split(rows))

    def bank(self, rows: Tensor) -> KnnBank:
        return KnnBank.from_chunks(self.chunks(rows))

    def distances(self, rows: Tensor, others: Tensor) -> Tensor:
        """Returns the distance from each of `rows` to its counterpart in `others`."""
        pairs = zip(self.chunks(rows), self.chunks(others), strict=True)
        return torch.cat([(first - second).norm(dim=1).cpu() for first, second in pairs])

    def log_lengths(self) -> Tensor:
        """Returns the logarithm of each vector's length. It is −∞ for zeros, and NaN for a NaN or an infinity."""
        parts = []
        for values in map(self._read, self.split(torch.arange(len(self.vectors), device="cpu"))):
            largest = values.abs().amax(1)
            logs = values.div_(largest[:, None]).norm(dim=1).log() + largest.log()
            parts.append(logs.masked_fill(largest == 0, -torch.inf).float().cpu())
        return torch.cat(parts)

    def first_equal(self, rows: Tensor) -> Tensor:
        """Returns, for each of the ascending `rows`, the first of them that has the same point."""
        factors = np.random.default_rng(0).integers(1 << 62, size=self.vectors.shape[1]) * 2 + 1
        odd = torch.from_numpy(factors).to(self.vectors.device)
        hashes = torch.cat([((chunk + 0.0).view(torch.int32) * odd).sum(1).cpu() for chunk in self.chunks(rows)])
        _, starts, inverse = np.unique(hashes.numpy(), return_index=True, return_inverse=True)
        first = rows[starts[inverse]]
        later = (first != rows).nonzero()[:, 0]
        collided = later[self.distances(rows[later], first[later]) > 0]
        first[collided] = rows[collided]
        return first

    def _read(self, rows: Tensor) -> Tensor:
        return self.vectors.index_select(0, rows.to(self.vectors.device)).double()
