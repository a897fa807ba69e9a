"""Defines what `audit` returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trajkern.core.activations import Labels


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """This is the result of `audit`, with one entry for each row, on the CPU. Printing it gives a summary.

    Attributes:
        score: The scores, which are higher for ordinary rows. Duplicates share theirs.
            A row that cannot be compared, such as one with a NaN, has −∞.
        is_outlier: Whether the score is below `threshold`.
        duplicate_of: The first row of the row's group of duplicates, or −1 for that row and for a row in no group.
        suggested_label: The label that the row should have, which is its own unless `is_mislabelled`. It is None
            without labels.
        is_mislabelled: Whether the label is likely wrong. Without labels, none is.
        label_score: The estimated probability that the label is right, if one label in twenty is random. It is None
            without labels.
        duplicate_in_other: The nearest row of the second set if it is a duplicate, or else −1. It is None without a
            second set.
        neighbours: The (N, 5) nearest rows outside the row's group, one of each group, padded with −1.
        threshold: The score below which a row is an outlier.
        cautions: The warnings that the audit gave.

    Examples:
        >>> import trajkern
        >>> rows = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
        >>> rows[[50, 70]] = rows[3].clone()
        >>> [group.tolist() for group in trajkern.audit(rows).duplicate_groups]
        [[3, 50, 70]]
    """

    score: Tensor
    is_outlier: Tensor
    duplicate_of: Tensor
    suggested_label: Labels | None
    is_mislabelled: Tensor
    label_score: Tensor | None
    duplicate_in_other: Tensor | None
    neighbours: Tensor
    threshold: float
    cautions: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.score)

    def __repr__(self) -> str:
        copies = self.duplicate_of[self.duplicate_of >= 0]
        lines = [
            f"Rows: {len(self):,}",
            f"Outliers: {int(self.is_outlier.sum()):,}",
            f"Duplicates of an earlier row: {len(copies):,}"
            + f" (groups: {len(copies.unique()):,})" * bool(len(copies)),
        ]
        if self.suggested_label is not None:
            lines.append(f"Likely wrong labels: {int(self.is_mislabelled.sum()):,}")
        if self.duplicate_in_other is not None:
            lines.append(f"Also in the other set: {int((self.duplicate_in_other >= 0).sum()):,}")
        return "\n".join(lines)

    @property
    def duplicate_groups(self) -> list[Tensor]:
        """Returns the rows of each group of duplicates in order, and the largest group first."""
        copies = (self.duplicate_of >= 0).nonzero()[:, 0]
        firsts, counts = self.duplicate_of[copies].unique(return_counts=True)
        order = torch.cat([firsts, self.duplicate_of[copies]]).argsort(stable=True)
        return sorted(torch.cat([firsts, copies])[order].split((counts + 1).tolist()), key=len, reverse=True)
