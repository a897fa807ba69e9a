"""Lets a fit go on without logits that it only may read, where the data has unusable ones."""

from collections.abc import Iterable, Iterator

import torch

from trajkern.core.activations import Activations
from trajkern.core.checks import warn_unsuitable
from trajkern.detectors.framework.batch import first_bad_row
from trajkern.detectors.framework.chunks import Data


class OptionalLogits:
    """This filter gives all batches the logits' width of the first, and only finite values, so that they can be joined.

    Args:
        applies: Whether the logits are optional. Otherwise the data passes as it is.
        may_drop: Whether unusable logits are dropped. Otherwise they are passed on, to be refused.
    """

    def __init__(self, applies: bool, *, may_drop: bool = True) -> None:
        self._applies, self._may_drop, self._are_usable = applies, may_drop, True

    def mended(self, data: Data) -> Data:
        if not self._applies or not isinstance(data, Activations | Iterable):
            return data
        return next(self._batches([data])) if isinstance(data, Activations) else self._batches(data)

    def if_usable(self, rows: Activations) -> Activations:
        """Returns rows that came from `mended`, without logits once any of those have been made up."""
        return rows if self._are_usable else rows.replace(logits=None)

    def _batches(self, data: Iterable[Activations]) -> Iterator[Activations]:
        width = None
        for acts in data:
            if isinstance(acts, Activations) and len(acts):
                found = 0 if acts.logits is None else acts.logits.shape[1]
                width = found if width is None else width
                acts = self._with_width(acts, found, width)
            yield acts

    def _with_width(self, acts: Activations, found: int, width: int) -> Activations:
        if found == width:
            if acts.logits is None or first_bad_row([acts.logits]) is None:
                return acts
            # −∞ masks a class, and the lowest finite value gives it the same probability.
            logits = acts.logits.clamp_min(torch.finfo(acts.logits.dtype).min)
            if first_bad_row([logits]) is None:
                return acts.replace(logits=logits)
        if not self._may_drop:
            return acts
        if self._are_usable:
            warn_unsuitable(
                "some logits are missing, of another width, NaN or +inf, so the detector is fitted without them: "
                "give every batch the same finite logits, or none"
            )
        self._are_usable = False
        device = None if acts.features is None else acts.features.device
        return acts.replace(logits=torch.zeros(len(acts), width, device=device) if width else None)
