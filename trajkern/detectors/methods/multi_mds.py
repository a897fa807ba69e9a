"""Sums the Mahalanobis scores of every block."""

from typing import Any

import torch
from torch import Tensor

from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Detector, Fitting, accumulated, register, stored
from trajkern.detectors.framework.given_array import GivenArray, given_array
from trajkern.detectors.statistics.gaussians import factor
from trajkern.detectors.statistics.moments import ClassMoments
from trajkern.ops import Mahalanobis


class BlockMoments:
    """This statistic holds the `ClassMoments` of each block's state."""

    def __init__(self, fitting: Fitting) -> None:
        self.blocks = [ClassMoments(width, fitting.device, fitting.class_index) for width in fitting.layout["states"]]

    def merge(self, other: "BlockMoments") -> None:
        for own, added in zip(self.blocks, other.blocks, strict=True):
            own.merge(added)

    def state_dict(self) -> dict[str, Any]:
        return {"blocks": [moments.state_dict() for moments in self.blocks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for moments, saved in zip(self.blocks, state["blocks"], strict=True):
            moments.load_state_dict(saved)


@register("multi-mds")
class MultiMds(Detector):
    """Scores the weighted sum, over the blocks, of `mds` on each block's state.

    Args:
        block_weights: The weight of each block, in the order of `Scorer.layers`. None means 1 for each.
    """

    needs = ("states", "labels")

    block_weights: GivenArray | None = None

    sums: BlockMoments = accumulated(lambda _, fitting: BlockMoments(fitting))
    ops: list[Mahalanobis] = stored()
    scales: Tensor = stored()

    def check_settings(self) -> None:
        vars(self)["block_weights"] = given_array("block_weights", self.block_weights, ("blocks",))

    def start(self, fitting: Fitting) -> None:
        blocks = len(fitting.layout["states"])
        weights = torch.ones(blocks) if self.block_weights is None else self.block_weights.values
        if len(weights) != blocks:
            raise MissingInputError(f"multi-mds has {len(weights)} block_weights, but there are {blocks} blocks")
        self.scales = -weights.to(fitting.device)

    def update(self, batch: Batch) -> None:
        for moments, state in zip(self.sums.blocks, batch.states, strict=True):
            moments.add(state, batch.classes)

    def finish(self, fitting: Fitting) -> None:
        self.ops = [factor(moments, fitting) for moments in self.sums.blocks]

    def evaluate(self, batch: Batch) -> Tensor:
        distances = [op.nearest(state.float())[0] for op, state in zip(self.ops, batch.states, strict=True)]
        return (torch.stack(distances, 1) * self.scales).sum(1)
