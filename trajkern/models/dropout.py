"""Defines the reading that runs the model many times with its dropout switched on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trajkern.core.devices import on_scoring_device
from trajkern.core.errors import MissingInputError
from trajkern.models.forward import FirstPass, logits_of
from trajkern.models.head import head_logits, head_weights
from trajkern.models.padding import REFUSALS, without_padding
from trajkern.models.readings import FurtherPass

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_SAMPLES_PER_PASS = 32


@dataclass(frozen=True)
class DropoutSamples(FurtherPass):
    """Gives the softmax's mean variance over `samples` dropout masks, and 1 less its largest mean.

    An input's samples make a batch of their own, and every input gets the same masks. So neither the other inputs nor
    torch's random state matters, and no module leaves eval mode.
    """

    name = "dropout-samples"
    samples: int

    @property
    def passes(self) -> int:  # type: ignore[override]
        return self.samples

    def take(self, first: FirstPass) -> list[Tensor]:
        probe = _Probe()
        features = first.run(first.row(0), summarise=False, mode=probe).features
        if not probe.calls:
            raise MissingInputError(
                "mcd needs a model with dropout, but this one calls none with p above 0: for a timm model, pass "
                "drop_rate to create_model; or choose another detector"
            )
        structure, (rate, marker), *others = first.run.structure, *probe.calls
        head = first.head or (head_weights(structure.head) if structure.head and structure.is_linear else None)
        # If the only dropout is on the head's input, the rest of the model need not run again.
        is_last = head is not None and not others and torch.equal(marker.flatten().float(), features.flatten())
        total = squares = 0
        for start in range(0, self.samples, _SAMPLES_PER_PASS):
            count, masks = min(_SAMPLES_PER_PASS, self.samples - start), _Masks(start)
            if head is not None and is_last:
                kept = masks.draw(0, (count, features.shape[1]), rate, features)
                logits = head_logits((first.outputs.features.detach()[:, None] * kept).flatten(0, 1), head)
            else:
                logits = torch.cat([_sampled(first, row, count, masks) for row in range(len(first.inputs.main))])
            p = on_scoring_device(logits).double().softmax(1).unflatten(0, (-1, count))
            if start == 0:
                origin = p[:, :1]  # so that the sum of squares does not cancel
            total, squares = total + (p - origin).sum(1), squares + (p - origin).square().sum(1)
        variances = (squares - total * total / self.samples) / (self.samples - 1)
        means = origin[:, 0] + total / self.samples
        return [torch.stack([variances.mean(1), 1 - means.amax(1)], 1).float()]  # type: ignore[attr-defined]


def _sampled(first: FirstPass, row: int, count: int, masks: "_Masks") -> Tensor:
    """Returns the logits of `count` samples of one row. Padding is cut off, as it would change the masks' shapes."""
    run, inputs, real = first.run, first.inputs, first.outputs.real
    if real is not None:
        with suppress(*REFUSALS):  # a model may take only one length
            copies = without_padding(inputs, real, row).repeat_first(count)
            return logits_of(run(copies, summarise=False, mode=masks), first.head)
    return logits_of(run(first.row(row).repeat_first(count), summarise=False, mode=masks), first.head)


class _Dropouts(TorchFunctionMode):
    """Hands each call of a dropout function in this thread to `replace`, whether or not it is in training mode."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _DROPOUTS or not kwargs or not kwargs["p"]:
            return func(*args, **kwargs or {})
        (tensor,) = args
        shape = tensor.shape if func is functional.dropout else (*tensor.shape[:2], *[1] * (tensor.ndim - 2))
        result = self.replace(tensor, tuple(shape), kwargs["p"])
        return tensor.copy_(result) if kwargs["inplace"] else result

    def replace(self, tensor: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
        raise NotImplementedError


class _Probe(_Dropouts):
    """Lists the calls, and puts out values that can be recognised later in the pass."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[float, Tensor]] = []

    def replace(self, tensor: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
        marker = torch.arange(tensor.numel(), device=tensor.device).sin().to(tensor.dtype).view(tensor.shape)
        self.calls.append((rate, marker.clone()))
        return marker


class _Masks(_Dropouts):
    """Applies a mask that depends only on the seed, on the call's place in the pass, and on its shape."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._calls = seed << 16, 0
        self._drawn: dict[int, Tensor] = {}

    def __enter__(self) -> Any:
        self._calls = 0
        return super().__enter__()

    def replace(self, tensor: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
        self._calls += 1
        return tensor * self.draw(self._calls - 1, shape, rate, tensor)

    def draw(self, call: int, shape: tuple[int, ...], rate: float, like: Tensor) -> Tensor:
        if call not in self._drawn or self._drawn[call].shape != shape:
            # It is drawn on the CPU, so that every device gives the same scores.
            uniform = torch.rand(shape, generator=torch.Generator().manual_seed(self._seed + call), device="cpu")
            self._drawn[call] = uniform.ge_(rate).div_(1 - rate or 1).to(like)
        return self._drawn[call]
