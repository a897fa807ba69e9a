"""Finds the rows that duplicate held-out ones, or ones that were fitted on earlier."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.ops import KnnBank
from trajkern.splitting.duplicates import Sketcher, compared_fields, duplicate_radii
from trajkern.splitting.held_rows import label_codes

_MARGIN = 1000
"""Each row is judged alone, with no evidence of duplicates in the data, so a chance match must be this much rarer."""


class Reference:
    """A reference holds the sketches of some held-out rows, whose density says how close a duplicate is.

    It compares the features, or else the first field that its rows have.
    """

    def __init__(self, chunks: Sequence[Activations]) -> None:
        self._has_features, self._has_logits = chunks[0].features is not None, chunks[0].logits is not None
        self._has_states = chunks[0].states is not None
        rows = Activations.concatenate(self._compared(chunk).to("cpu") for chunk in chunks)
        self._sketcher = Sketcher(rows)
        self._bank = KnnBank(self._sketcher(rows))
        codes = torch.cat([label_codes(chunk) for chunk in chunks]).numpy()
        self._codes, classes, self._sizes = np.unique(codes, return_inverse=True, return_counts=True)
        self._classes = torch.from_numpy(classes)

    def __len__(self) -> int:
        return len(self._bank)

    def matches(self, rows: Activations, *, exactly: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of the rows duplicate one of the reference, and the number of the nearest one there."""
        sketches = self._sketcher(self._compared(rows))
        squares, nearest = (column[:, 0] for column in self._bank.topk(sketches, 1))
        radii = self._radii(rows, sketches, len(self), exactly)
        return (squares.sqrt() < radii).numpy(), nearest.numpy()

    def are_duplicates(self, rows: Activations, nearest: Tensor, searched: int) -> np.ndarray:
        """Returns which rows duplicate `nearest`, the features that are nearest to each among `searched` rows."""
        sketches = self._sketcher(self._compared(rows))
        distances = (sketches - self._sketcher(Activations(nearest))).norm(dim=1)
        return (distances < self._radii(rows, sketches, max(searched, len(self)), False)).numpy()

    def _radii(self, rows: Activations, sketches: Tensor, searched: int, exactly: bool) -> Tensor:
        codes = label_codes(rows).numpy()
        classes = np.searchsorted(self._codes, codes).clip(max=len(self._codes) - 1)
        radii = duplicate_radii(self._bank, self._classes, sketches, torch.from_numpy(classes), _MARGIN * searched)
        # A class whose spread is unknown may be far tighter than the others.
        has_spread = (self._codes[classes] == codes) & (self._sizes[classes] > 1)
        return radii.sure.where(torch.from_numpy(has_spread & (not exactly)), radii.exact)

    def _compared(self, rows: Activations) -> Activations:
        if self._has_features:
            return Activations(rows.features)
        if self._has_states:
            return Activations(compared_fields(Activations(states=rows.states))[-1])
        return Activations(rows.logits if self._has_logits else compared_fields(Activations(readings=rows.readings))[0])
