"""Defines what a `Scorer` returns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from trajkern.core.activations import Labels
from trajkern.core.labels import labels_at


@dataclass(frozen=True, eq=False)
class ScorerOutput:
    """This is a scorer's result for a batch, with one entry for each input.

    It is on the model's device, or on the CPU if that has no float64, as `mps` has not.

    Attributes:
        logits: The (N, C) logits, from the fitted head if there is one. They are None for a model with no head that
            was fitted without labels.
        score: The scores, which are higher for in-distribution (ID) inputs, and −∞ for a NaN or an infinity.
        p_value: The share of ID inputs that is expected to score this low or lower. With `confidence` it is an upper
            bound on that share, and with `per_class` the share is of the input's predicted class.
        is_ood: Whether the p-value is within the false-alarm rate.
        classes: The label of each column of `logits`, or None where the label is the column's index.
        heat_map: For the `patches` detector, the (N, H, W) maps at the input's size, which are higher where an image is
            more unusual. A map's peak is minus its score. For other detectors it is None.
        mask: The pixels of `heat_map` that are over the threshold, or None. An image has some exactly if it `is_ood`.

    Examples:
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
    heat_map: Tensor | None = field(default=None, repr=False)
    mask: Tensor | None = field(default=None, repr=False)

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

    def to_records(self, *, logits: bool = False) -> list[dict[str, Any]]:
        """Converts the batch to plain values that strict JSON can hold. This waits for a GPU.

        Args:
            logits: Whether each record also has its list of `logits`.

        Returns:
            A dict for each input, with its `label`, `score`, `p_value` and `is_ood`. A number that is not finite
            becomes None, and so does the label of an input with no finite score. A label of a type that JSON lacks
            becomes text.

        Examples:
            >>> import torch
            >>> score, p_value = torch.tensor([2.0, -torch.inf]), torch.tensor([0.5, 0.03125])
            >>> for record in ScorerOutput(torch.eye(2), score, p_value, p_value <= 0.05, None).to_records():
            ...     print(record)
            {'label': 0, 'score': 2.0, 'p_value': 0.5, 'is_ood': False}
            {'label': None, 'score': None, 'p_value': 0.03125, 'is_ood': True}
        """
        scores, labels, missing = _plain(self.score.tolist()), self.label, [None] * len(self.score)
        names = missing if labels is None else _plain(labels.tolist())
        columns = {
            "label": [None if score is None else name for name, score in zip(names, scores, strict=True)],
            "score": scores,
            "p_value": _plain(self.p_value.tolist()),
            "is_ood": self.is_ood.tolist(),
        }
        if logits:
            columns["logits"] = missing if self.logits is None else _plain(self.logits.tolist())
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):  # in an array of objects
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    return value if isinstance(value, str | int | None) else str(value)
