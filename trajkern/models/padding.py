"""Runs padded rows again without their padding, to learn whether it changes a model's answer."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from trajkern.core.cautions import caution
from trajkern.core.errors import PaddingWarning
from trajkern.models.inputs import Inputs
from trajkern.models.mask_forms import masked_axes

# A pass returns its features and states.
Pass = Callable[[Inputs], list[Tensor]]

# What a model raises for a length or a mask that it does not take.
REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)
_ADVICE = {
    "left": "pad on the right, or pass position_ids that count only the real tokens",
    "right": "give the model its mask if it has none, or else pad the calibration data as you will pad new inputs",
}


class _HostCopy:
    """Copies a tensor to the host without waiting for a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    @property
    def arrived(self) -> bool:
        return self._event is None or self._event.query()


class PaddingCheck:
    """Warns once if a padded row gives another answer than it gives without its padding.

    A row is run again only if its share of padding on one side is more than twice that of any row before it. On a
    GPU each step is taken by the first call that finds the result of the step before on the host.
    """

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._checked: dict[tuple[str, ...], float] = {}
        self._finished = False
        self._batches: list[tuple[_HostCopy, Inputs, list[Tensor]]] = []
        self._changes: list[tuple[_HostCopy, str]] = []

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return PaddingCheck, (self._tolerance,)  # a CUDA event cannot be pickled

    def __call__(self, run: Pass, inputs: Inputs, real: Tensor, results: list[Tensor]) -> None:
        if self._finished or torch.compiler.is_compiling():
            return
        if real.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        batches, self._batches = self._batches, []
        if not batches or batches[0][0].arrived:
            if real.is_cuda:  # the caller may fill its buffers again before the mask arrives
                inputs, results = inputs.map(Tensor.clone), [result.clone() for result in results]
            batches.append((_HostCopy(real), inputs, results))
        for batch in batches:
            if batch[0].arrived:
                self._rerun(run, batch[0].tensor, *batch[1:])
            else:
                self._batches.append(batch)
        changes, self._changes = self._changes, []
        for change, side in changes:
            if not change.arrived:
                self._changes.append((change, side))
            elif (size := float(change.tensor)) > self._tolerance and not self._finished:
                self._finished = True
                caution(
                    f"padding on the {side} changes what the model itself computes, here by {size:.0%}, so a score "
                    f"depends on how its input was padded: {_ADVICE[side]}",
                    PaddingWarning,
                )

    def _rerun(self, run: Pass, real: Tensor, inputs: Inputs, results: list[Tensor]) -> None:
        flat = real.flatten(1)
        shares = (1 - flat.float().mean(1)) * flat.any(1)
        for side, is_side in (("left", ~flat[:, 0]), ("right", flat[:, 0])):
            share, row = (value.item() for value in (shares * is_side).max(0))
            form = side, *inputs.tensors  # a call that forgets the mask is checked afresh
            if share <= 2 * self._checked.get(form, 0.0):
                continue
            self._checked[form] = share
            # A model may have a least length, as a convolution has, or take only one, as Whisper does.
            padded = ((shares * is_side) > 0).nonzero()[:, 0]
            for tried in dict.fromkeys([int(row), int(padded[shares[padded].argmin()])]):
                with suppress(*REFUSALS):
                    alone = run(without_padding(inputs, real, tried))
                    changes = [(a[tried] - b[0]).norm() / b[0].norm() for a, b in zip(results, alone, strict=True)]
                    self._changes.append((_HostCopy(torch.stack(changes).max()), side))
                    break


def without_padding(inputs: Inputs, real: Tensor, row: int) -> Inputs:
    """Returns two copies of the row, cut to the smallest box that holds its real positions."""
    places = real[row].nonzero()
    box = list(zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True))

    def cut(tensor: Tensor) -> Tensor:
        for axis, (first, last) in zip(masked_axes(tensor, real), box, strict=False):
            tensor = tensor.narrow(axis, first, last + 1 - first)
        return tensor[row : row + 1]

    return inputs.map_rows(cut).repeat_first(2)
