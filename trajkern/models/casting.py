"""Decides whether a model takes its integer input as indices or as numbers."""

import torch
from torch import nn

from trajkern.models.hooks import eval_with_hooks
from trajkern.models.inputs import Inputs


def needs_floats(model: nn.Module, inputs: Inputs, dtype: torch.dtype) -> bool:
    """Tells whether the main input, which is not floating, must be cast: it holds pixels, or only floats work."""
    if inputs.main.dtype == torch.uint8 and inputs.main.ndim > 3:
        return True
    if next(iter(inputs.tensors)).endswith("input_ids"):
        return False
    rows = inputs.repeat_first(2)
    with eval_with_hooks(list(model.modules()), after={}):
        try:
            model(*rows.args, **rows.kwargs)
        except (RuntimeError, TypeError, AssertionError) as error:
            rows = rows.with_main(rows.main.to(dtype))
            try:
                model(*rows.args, **rows.kwargs)
            except (RuntimeError, TypeError, AssertionError):
                raise error from None
            return True
    return False
