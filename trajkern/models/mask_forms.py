"""Reads and writes the forms in which a model's input can say which positions are padding."""

import re
from typing import Literal

import torch
from torch import Tensor

Form = Literal["nonzero", "zero", "additive", "lengths", "last lengths"]
"""Real positions are nonzero, or zero, or zero beside large negative numbers. Or they are counted, along the main
input's second axis or its last."""

# Hugging Face's masks are nonzero at real positions, and torch's at padding. Each has its number of axes.
KNOWN_MASKS: dict[str, tuple[Form, int]] = {
    "attention_mask": ("nonzero", 2),
    "pixel_attention_mask": ("nonzero", 2),
    "pixel_mask": ("nonzero", 3),
    "src_key_padding_mask": ("zero", 2),
    "key_padding_mask": ("zero", 2),
}
_LENGTHS = re.compile(r"len|size|count|\bn(um)?_")
_ADDED_AT_PADDING = -1e4


def possible_forms(name: str, tensor: Tensor, main: Tensor) -> list[Form]:
    """Returns the forms that an input's name and shape allow, with the likeliest first."""
    if tensor is main or tensor.shape[:1] != main.shape[:1] or name.endswith("ids") or tensor.is_complex():
        return []
    if tensor.ndim == 1:
        if tensor.is_floating_point() or not _LENGTHS.search(name):
            return []
        return ["lengths"] if main.ndim == 2 else ["lengths", "last lengths"]
    if ("mask" not in name and _is_square(tensor, main)) or not masked_axes(main, _by_position(tensor, main)):
        return []
    usual = KNOWN_MASKS[name][0] if name in KNOWN_MASKS else "zero" if "pad" in name else "nonzero"
    forms: list[Form] = [usual, "nonzero" if usual == "zero" else "zero"]
    if tensor.is_floating_point():
        # A second map or sequence of values is far more common than a floating mask under another name.
        return [*forms, "additive"] if "mask" in name or tensor.ndim == 2 else []
    return forms


def read_mask(form: Form, tensor: Tensor, main: Tensor) -> Tensor:
    """Returns the (N, *positions) mask that is True at real positions."""
    if form in ("lengths", "last lengths"):
        return torch.arange(main.shape[1 if form == "lengths" else -1], device=tensor.device) < tensor[:, None]
    return _by_position(tensor != 0 if form == "nonzero" else tensor == 0, main)


def write_mask(form: Form, real: Tensor, like: Tensor, main: Tensor) -> Tensor:
    """Returns the input, with the shape and dtype of `like`, that `read_mask` turns into `real`."""
    if form in ("lengths", "last lengths"):
        return real.sum(1).to(like.dtype)
    values = (real if form == "nonzero" else ~real).to(like.dtype)
    if form == "additive":
        values = values * _ADDED_AT_PADDING
    if _is_square(like, main):
        return values.reshape(len(real), *(like.ndim - 2) * [1], -1).expand(like.shape).clone()
    return values.reshape(like.shape)


def masked_axes(tensor: Tensor, mask: Tensor) -> tuple[int, ...]:
    """Returns the axes of `tensor` that the mask's positions lie along, which are its first or its last ones."""
    count = mask.ndim - 1
    if 0 < count < tensor.ndim and tensor.shape[0] == mask.shape[0]:
        for start in (1, tensor.ndim - count) if count == 1 else (tensor.ndim - count, 1):
            if tensor.shape[start : start + count] == mask.shape[1:]:
                return tuple(range(start, start + count))
    return ()


def _is_square(mask: Tensor, main: Tensor) -> bool:
    """Tells whether the mask has a row of keys for each query of a sequence."""
    return main.ndim < 4 and mask.ndim > 2 and mask.shape[-2] == mask.shape[-1] == main.shape[1]


def _by_position(mask: Tensor, main: Tensor) -> Tensor:
    """Removes the axes that attention broadcasts over. A key is real if any query sees it."""
    if _is_square(mask, main):
        return mask.flatten(1, -2).any(1)
    while mask.ndim > 2 and mask.shape[1] == 1:
        mask = mask[:, 0]
    return mask[..., 0] if mask.ndim > 2 and mask.shape[-1] == 1 else mask
