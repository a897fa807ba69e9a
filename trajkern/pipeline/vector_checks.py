"""Warns where a detector cannot see what tells a user's vectors apart. A model's features have neither problem."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.cautions import caution
from trajkern.core.errors import UnsuitableDataWarning
from trajkern.detectors import Detector
from trajkern.pipeline.head import Head

_FEWEST_LEVELS = 256
"""A column's range must hold this many float32 values."""
_FLOAT64_NOISE = 1e-13
_LARGEST = 1e17
"""Distances are squared in float32, which ends at about 1e38 and 1e-38."""
_MOST_COLUMNS_FOR_WARNING = 3
_ONE_LENGTH = 1.01


class VectorRanges:
    """This class keeps the range of each column and of the vectors' length, and which columns float32 would round."""

    def __init__(self) -> None:
        self._highest: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
        values = torch.cat([rows, lengths], 1)
        highest = torch.stack([values.amax(0), -values.amin(0), (values.float() != values).any(0)]).cpu()
        self._highest = highest if self._highest is None else self._highest.maximum(highest)

    def warn_of_rounding(self, columns: Sequence[str] | None = None) -> None:
        """Warns if float32, in which the bank and the head compute, loses a column or cannot hold the distances."""
        if self._highest is None:
            return
        high, minus_low, is_rounded = self._highest[:, :-1]
        sizes, spans = high.maximum(minus_low), high + minus_low
        is_coarse = spans < _FEWEST_LEVELS * torch.finfo(torch.float32).eps * sizes
        if lost := (is_coarse & (is_rounded > 0) & (spans > _FLOAT64_NOISE * sizes)).nonzero().flatten().tolist():
            first, others = lost[0], f", as it does {len(lost) - 1} more" * (len(lost) > 1)
            caution(
                f"column {repr(columns[first]) if columns else first} varies by only {spans[first]:.3g} around "
                f"{(high - minus_low)[first] / 2:.6g}. Parts of the scoring compute in float32, which blurs that "
                f"column{others}, so verdicts may be wrong: subtract a typical value from it, here and when you score",
                UnsuitableDataWarning,
            )
        elif (span := float(spans.max())) > _LARGEST or 0 < span < 1 / _LARGEST:
            caution(
                f"the vectors vary by up to {span:.3g}. Parts of the scoring compute in float32, which cannot hold "
                "the square of that, so verdicts may be wrong: scale them, here and when you score",
                UnsuitableDataWarning,
            )

    def warn_of_lost_length(self, detector: Detector, head: Head) -> None:
        """Warns if the vectors have few columns and many lengths, and the fitted detector sees only directions."""
        if self._highest is None or (width := self._highest.shape[1] - 1) > _MOST_COLUMNS_FOR_WARNING:
            return
        longest, minus_shortest, _ = self._highest[:, -1].tolist()
        if longest > -minus_shortest * _ONE_LENGTH and _ignores_length(detector, head, width):
            caution(
                f"{detector.name} sees only a vector's direction, which says little in {width} "
                f"column{'s' * (width > 1)}: it accepts a point at any distance, if the direction is usual. "
                "Use the detector 'default' or 'mds'",
                UnsuitableDataWarning,
            )


def _ignores_length(detector: Detector, head: Head, width: int) -> bool:
    """Tries the detector, so that the answer is right for a fusion and for a user's own too."""
    if not detector.layout.keys() <= ({"features"} if head.fitted is None else {"features", "logits"}):
        return False
    rows, head = torch.randn(16, width, generator=torch.Generator().manual_seed(0)), head.to(torch.device("cpu"))
    short, usual, long = (detector.score(head.apply(Activations(rows * scale))) for scale in (2**-10, 1, 2**10))
    return torch.allclose(short, usual) and torch.allclose(long, usual) and bool((usual != usual[0]).any())
