"""Measures how much of one set of rows has a duplicate in another, which is read once."""

import math
from collections.abc import Iterable

import torch

from trajkern.core.activations import Activations
from trajkern.core.sampling import ClassIndex, Reservoir
from trajkern.ops import KnnBank
from trajkern.splitting.duplicates import MOST_ROWS, NOTABLE_SHARE, Sketcher, duplicate_radii

_MAX_QUERIES = 1000
_SAMPLE_ROWS = 4000
_FEWEST_COPIES = 2
_MARGIN = 4
"""A small set can have a few more near duplicates than its share by chance."""


class Overlap:
    """This class compares an even sample of the `rows` rows in `held` with every chunk that is added."""

    def __init__(self, held: Iterable[Activations], rows: int) -> None:
        sample = Activations.concatenate(chunk[:: math.ceil(rows / _MAX_QUERIES)].to("cpu") for chunk in held)
        self._sketcher = Sketcher(sample)
        self._queries = self._sketcher(sample)
        self._distances = self._queries.new_full((len(self._queries),), math.inf)
        self._nearest_classes = torch.zeros_like(self._distances, dtype=torch.int64)
        self._class_index = ClassIndex()
        self._sample = Reservoir(_SAMPLE_ROWS, 0, cover=True)

    def add(self, chunk: Activations) -> None:
        """Takes a chunk of the other set, which has the same fields."""
        sketches, classes = self._sketcher(chunk), torch.from_numpy(self._class_index(chunk))
        squares, nearest = (column[:, 0] for column in KnnBank(sketches).topk(self._queries, 1))
        self._nearest_classes = classes[nearest].where(squares.sqrt() < self._distances, self._nearest_classes)
        self._distances = self._distances.minimum(squares.sqrt())
        self._sample.add(Activations(sketches, labels=classes))

    def share(self) -> float:
        """Returns the share of the held rows that have a duplicate, or 0 if it is too small to matter. Call it once."""
        rows, sample = self._sample.rows_seen, self._sample.split()[0]
        assert sample.features is not None
        bank, classes = KnnBank(sample.features), torch.as_tensor(sample.labels)
        radii = duplicate_radii(bank, classes, self._queries, self._nearest_classes, rows)
        likely, sure, exact = (int((self._distances < radius).sum()) for radius in radii)
        count = len(self._queries)
        if likely >= MOST_ROWS * count + _MARGIN:
            return likely / count
        notable = NOTABLE_SHARE * count
        return sure / count if sure >= notable + _MARGIN or exact >= max(notable, _FEWEST_COPIES) else 0
