"""Tries a model on altered inputs, to learn what marks its padding and which of its blocks are causal."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trajkern.models.inputs import Inputs
from trajkern.models.mask_forms import Form, masked_axes, read_mask, write_mask
from trajkern.models.padding import REFUSALS

# A pass gets the mask to pool by, and returns its states and then its features.
MaskedPass = Callable[[Inputs, Tensor], list[Tensor]]

IGNORED = 0.1
"""Positions count as ignored if they move the features by less than this share of what real ones do."""
FAR_LESS = 0.01
_ROUNDING = 1e-5


def leak(run: MaskedPass, inputs: Inputs, name: str, form: Form) -> float:
    """Returns the effect of padding relative to that of real positions, if the input `name` is a mask of that form."""
    rows = inputs.repeat_first(2)
    mask, main = rows.tensors[name], rows.main
    shape = (given := read_mask(form, mask, main)).shape
    axis, length = masked_axes(main, given)[-1], shape[-1]
    real = (torch.arange(length, device=mask.device) < length // 2).expand(shape)
    call = rows.map(lambda each: write_mask(form, real, mask, main) if each is mask else each)
    other, quarter, results = _altered(main, axis), max(1, length // 4), []
    for start, count in ((0, 0), (0, quarter), (length - quarter, quarter)):
        altered = main.clone()
        altered.narrow(axis, start, count).copy_(other.narrow(axis, start, count))
        try:
            results.append(run(call.with_main(altered), real)[-1])
        except REFUSALS:
            return 1.0
    return _ratio(*results)


def is_padding_id(run: MaskedPass, inputs: Inputs, token: int) -> bool:
    """Tells whether the model, given no mask, ignores that token after a sentence or before it."""
    rows = inputs.repeat_first(2)
    length = rows.main.shape[1]
    half, (word, other_word, *_) = length // 2, (each for each in (2, 1, 0) if each != token)

    def features(ids: list[int]) -> Tensor:
        tokens = rows.main.new_tensor([ids, ids])
        call = rows.map(lambda each: each[:, : len(ids)] if each.shape[:2] == rows.main.shape else each)
        return run(call.with_main(tokens), tokens != token)[-1]

    sentence, padding = half * [word], (length - half) * [token]
    try:
        alone, longer = features(sentence), features(sentence + len(padding) * [other_word])
        return any(_ratio(alone, longer, features(ids)) < FAR_LESS for ids in (sentence + padding, padding + sentence))
    except REFUSALS:
        return False


def causal_outputs(run: MaskedPass, inputs: Inputs, real: Tensor) -> Sequence[bool] | None:
    """Tells for each result whether its late tokens see early ones, but not the reverse. None means too few tokens."""
    row = int(real.sum(1).argmax())
    if (count := int(real[row].sum())) < 2:
        return None
    rows = inputs.map_rows(lambda each: each[row : row + 1]).repeat_first(2)
    early = real[row] & (real[row].cumsum(0) <= count // 2)
    late, ids = real[row] & ~early, rows.main[0]

    def effects(altered: Tensor, pooled: Tensor) -> Tensor:
        call = rows.with_main(torch.stack([ids, _altered(ids, 0).where(altered, ids)]))
        return torch.stack([(new - old).norm() / old.norm() for old, new in run(call, pooled.expand(2, -1))])

    try:
        forwards, backwards = effects(early, late), effects(late, early)
    except REFUSALS:
        return ()
    return ((forwards > _ROUNDING) & (backwards < FAR_LESS * forwards)).tolist()


def _altered(main: Tensor, axis: int) -> Tensor:
    # Token ids must stay within the vocabulary.
    return main + 1 + main.abs().flip(axis) if main.is_floating_point() else (main.long() - 1).abs().to(main.dtype)


def _ratio(start: Tensor, by_real: Tensor, by_padding: Tensor) -> float:
    return float(((by_padding - start).norm() / (by_real - start).norm()).nan_to_num(1.0))
