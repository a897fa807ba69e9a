"""Grows a bank without packing its earlier rows again, by keeping it in a few segments."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trajkern.ops.knn.bank import KnnBank

_RATIO = 8
"""Each segment is over this many times as long as the next, so a million rows make at most five."""
_SHORTEST = 1024
"""Packing this many rows again costs less than searching a further segment for long."""
_CHUNK_ROWS = 2048


class SegmentedBank:
    """This bank searches several `KnnBank`s as one, with exactly the results of a bank of all their rows in order."""

    saved_name = "knn-bank-segments"

    def __init__(self, segments: Sequence[KnnBank]) -> None:
        if len({segment.rows.shape[1] for segment in segments}) != 1:
            raise ValueError("a bank needs at least one segment, and all of one width")
        self.segments = list(segments)
        *self._firsts, self._count = accumulate(map(len, segments), initial=0)
        self._lengths = [len(segment) for segment in segments]

    def __len__(self) -> int:
        return self._count

    @property
    def rows(self) -> Tensor:
        """Returns a copy of all the rows."""
        return torch.cat([segment.rows for segment in self.segments])

    def to(self, device: torch.device) -> "SegmentedBank":
        for segment in self.segments:
            segment.to(device)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        states = enumerate(segment.state_dict() for segment in self.segments)
        return {f"{number}.{key}": tensor for number, state in states for key, tensor in state.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "SegmentedBank":
        states: dict[int, dict[str, Tensor]] = {}
        for name, tensor in state.items():
            number, _, key = name.partition(".")
            states.setdefault(int(number), {})[key] = tensor
        return cls([KnnBank.from_state_dict(states[number]) for number in range(len(states))])

    def kth_distance(self, queries: Tensor, k: int, *, at_most: float | None = None) -> Tensor:
        found = self._search(queries, k, at_most)
        return torch.cat([each[0] for each in found], 1).topk(k, largest=False).values[:, -1]

    def topk(self, queries: Tensor, k: int, *, at_most: float | None = None) -> tuple[Tensor, Tensor]:
        found = self._search(queries, k, at_most)
        distances = torch.cat([each[0] for each in found], 1)
        shifted = [(rows + first).where(rows >= 0, rows) for (_, rows), first in zip(found, self._firsts, strict=True)]
        # ONNX has no stable sort, which gives ties to the lower index.
        for_export = self.segments[0]._for_export
        indices = torch.cat(shifted, 1)
        # A row at exactly `at_most` comes before the absent ones.
        keys = distances if at_most is None else distances.masked_fill(indices < 0, math.inf)
        order = (keys.topk(k, largest=False) if for_export else keys.sort(dim=1, stable=True)).indices[:, :k]
        return distances.gather(1, order), indices.gather(1, order)

    def _search(self, queries: Tensor, k: int, at_most: float | None) -> list[tuple[Tensor, Tensor]]:
        if not 1 <= k <= self._count:
            raise ValueError(f"k = {k} must be between 1 and the bank's size, {self._count} rows")
        pairs = zip(self.segments, self._lengths, strict=True)
        return [each.topk(queries, min(k, length), at_most=at_most) for each, length in pairs]


Bank = KnnBank | SegmentedBank


def segments_of(bank: Bank) -> list[KnnBank]:
    return list(bank.segments) if isinstance(bank, SegmentedBank) else [bank]


def extended(bank: Bank, rows: Tensor) -> Bank:
    """Returns a bank with `rows` at its end. It shares the long segments of `bank`, which stays as it is."""
    segments, parts = segments_of(bank), [rows]
    while segments and len(segments[-1]) <= max(_SHORTEST, _RATIO * sum(map(len, parts))):
        parts.insert(0, segments.pop().rows)
    # A large segment is in a file, and only a chunk of it may be copied to memory.
    last = KnnBank.from_chunks(chunk.to(rows.device) for part in parts for chunk in part.split(_CHUNK_ROWS))
    return SegmentedBank([*segments, last]) if segments else last


def rows_at(bank: Bank, indices: Tensor) -> Tensor:
    """Returns the rows with these indices, and reads no others."""
    segments, first = segments_of(bank), 0
    result = segments[0].rows.new_empty(len(indices), segments[0].rows.shape[1])
    for segment in segments:
        inside = (indices >= first) & (indices < first + len(segment))
        result[inside] = segment.rows[indices[inside] - first]
        first += len(segment)
    return result
