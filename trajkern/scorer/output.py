"""What a `Scorer` returns."""

from dataclasses import dataclass, field

from torch import Tensor

from trajkern.core.activations import Labels
from trajkern.core.labels import labels_at


@dataclass(frozen=True, eq=False)
class ScorerOutput:
    """One entry for each input, on the model's device."""

    logits: Tensor | None
    """(N, C), from the fitted head if there is one. None for a model with no head that was fitted without labels."""
    score: Tensor
    """Higher for in-distribution; −∞ for an input with a NaN or an infinity."""
    p_value: Tensor
    """The share of ID inputs expected to score this low or lower."""
    is_ood: Tensor
    classes: Labels | None = field(repr=False)
    """The label of each column of `logits`; None where it is the column's index."""

    @property
    def label(self) -> Labels | None:
        """The predicted labels: a tensor for integers, otherwise a NumPy array, which makes the host wait for a GPU."""
        if self.logits is None:
            return None
        columns = self.logits.argmax(1)
        return columns if self.classes is None else labels_at(self.classes, columns)
