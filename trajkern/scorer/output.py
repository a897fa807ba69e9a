"""Defines what a `Scorer` returns."""

from dataclasses import dataclass, field

from torch import Tensor

from trajkern.core.activations import Labels
from trajkern.core.labels import labels_at


@dataclass(frozen=True, eq=False)
class ScorerOutput:
    """This is a scorer's result for a batch, with one entry for each input, on the model's device.

    Attributes:
        logits: The (N, C) logits, from the fitted head if there is one. They are None for a model with no head that
            was fitted without labels.
        score: The scores, which are higher for in-distribution (ID) inputs, and −∞ for a NaN or an infinity.
        p_value: The share of ID inputs that is expected to score this low or lower.
        is_ood: Whether the p-value is within the false-alarm rate.
        classes: The label of each column of `logits`, or None where the label is the column's index.

    Example:
        >>> import torch
        >>> logits, p_value = torch.tensor([[2.0, 0.0], [0.1, 0.2]]), torch.tensor([0.6, 0.01])
        >>> out = ScorerOutput(logits, logits.amax(1), p_value, p_value <= 0.05, classes=torch.tensor([7, 9]))
        >>> out.label[~out.is_ood].tolist()
        [7]
    """

    logits: Tensor | None
    score: Tensor
    p_value: Tensor
    is_ood: Tensor
    classes: Labels | None = field(repr=False)

    @property
    def label(self) -> Labels | None:
        """Returns the predicted labels, or None if there are no logits.

        Integer labels come as a tensor. Others come as a NumPy array, which makes the host wait for a GPU.
        A model's single logit gives 1 where it is positive, and 0 elsewhere.
        """
        if self.logits is None:
            return None
        if self.classes is None and self.logits.shape[1] == 1:
            return (self.logits[:, 0] > 0).long()
        columns = self.logits.argmax(1)
        return columns if self.classes is None else labels_at(self.classes, columns)
