"""Defines the readings that are taken from the gradient of the logits by the blocks' outputs or by the weights."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trajkern.models.forward import FirstPass, logits_of, with_gradient
from trajkern.models.inputs import Inputs
from trajkern.models.readings import FurtherPass


@dataclass(frozen=True)
class NeuronStates(FurtherPass):
    """Gives, for each channel of each block, the mean of its output times the gradient of −mean log p by it."""

    name, passes = "neuron-states", 1
    reads_blocks = needs_gradient = True

    def take(self, first: FirstPass) -> list[Tensor]:
        loss = -with_gradient(first.logits).float().log_softmax(1).mean(1).sum()
        if not (taps := first.run.structure.states):
            return []
        blocks = [first.blocks[tap.call] for tap in taps]
        gradients = torch.autograd.grad(loss, [block.edge for block in blocks], retain_graph=True, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError("the logits depend on none of the recorded layers, so nac cannot read them")
        states = []
        for tap, block, gradient in zip(taps, blocks, gradients, strict=True):
            # A layer that does not lead to the logits, such as an auxiliary head's, adds the same to every score.
            products = tap.pooling.as_maps(block.values * (0 if gradient is None else gradient))
            if block.real is None:
                states.append(products.mean(2))
            else:
                real = block.real.flatten(1)[:, None]
                states.append(products.where(real, 0).sum(2) / real.sum(2).clamp_min(1))
        return states


@dataclass(frozen=True)
class WeightGradient(FurtherPass):
    """Gives the squared length of the gradient of Σ log p by all the model's weights. Each input runs alone."""

    name, passes = "weight-gradient", 3

    def take(self, first: FirstPass) -> list[Tensor]:
        weights = [weight for weight in first.run.model.parameters() if weight.is_floating_point()]
        frozen = {id(weight): weight.detach().requires_grad_() for weight in weights if not weight.requires_grad}
        head = first.head and (first.head[0].clone().requires_grad_(), first.head[1].clone().requires_grad_())
        leaves = [*(frozen.get(id(weight), weight) for weight in weights), *(head or ())]
        squares = []
        for row in range(len(first.inputs.main)):
            mode = _Unfreezing(frozen) if frozen else nullcontext()
            outputs = first.run(first.row(row), gradients=True, summarise=False, mode=mode)
            loss = with_gradient(logits_of(outputs, head)).float().log_softmax(1).sum()
            gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
            squares.append(torch.stack([_squared_length(each) for each in gradients if each is not None]).sum())
        return [torch.stack(squares)[:, None]]


def _squared_length(gradient: Tensor) -> Tensor:
    flat = gradient.to_dense().float().flatten()
    return flat.dot(flat)


class _Unfreezing(TorchFunctionMode):
    """Hands each operator a stand-in for a frozen weight, so that the model's own is never changed."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Inputs(args, kwargs or {}).map(lambda tensor: self._stand_ins.get(id(tensor), tensor))
        return func(*call.args, **call.kwargs)
