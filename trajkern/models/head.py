"""Finds the linear layer that makes a model's logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trajkern.models.trace import ADDITIONS, Call, Trace, Value
from trajkern.ops import full_precision

# Operations between the last layer and the output that keep it linear.
_LINEAR_OPERATIONS = {
    *("flatten", "view", "reshape", "squeeze", "contiguous", "clone", "detach", "to", "float", "dropout"),
    *("mean", "adaptive_avg_pool2d", "avg_pool2d"),
}
_DIVISIONS = ("div", "truediv", "itruediv", "idiv")
_PRODUCTS = ("mul", "rmul", "imul")


class HeadTerm(NamedTuple):
    """Describes one term of the logits' sum: `scale` times the output of `call`. Distilled DeiT has two."""

    call: Call
    scale: float


def find_head(trace: Trace) -> list[HeadTerm]:
    """Walks back from the output, and returns the layers that it is linear in. A model with no head has none."""
    value = trace.output
    if trace.is_embedding or any(size != 1 for size in value.shape[2:]):
        return []
    if value.operation in ("softmax", "log_softmax"):
        value = value.sources[0]
    terms = _terms(value, 1.0)
    gives_logits = all(_width(term.call) == trace.output.shape[-1 if len(value.shape) < 3 else 1] for term in terms)
    return terms if gives_logits else []


def head_weights(terms: list[HeadTerm]) -> tuple[Tensor, Tensor]:
    """Returns (W, b) in float32, such that logits = features @ W.T + b with the terms' inputs joined as features."""
    weights, biases = [], []
    for call, scale in terms:
        assert isinstance(call.module, nn.Linear | nn.Conv2d)
        weight, bias = call.module.weight.detach().float().flatten(1), call.module.bias
        weights.append(scale * weight)
        biases.append(weight.new_zeros(len(weight)) if bias is None else scale * bias.detach().float())
    return torch.cat(weights, dim=1), torch.stack(biases).sum(0)


def head_logits(features: Any, head: tuple[Tensor, Tensor]) -> Tensor:
    """Returns the logits that the head (W, b) gives for the features."""
    if features.shape[1] != head[0].shape[1]:
        raise ValueError(f"the head takes {head[0].shape[1]} features, but these have {features.shape[1]}")
    # Autograd refuses tensors that were made in inference mode.
    weight, bias = (part.to(features, copy=features.requires_grad) for part in head)
    with full_precision():
        return linear(features, weight, bias)


def _terms(value: Value, scale: float) -> list[HeadTerm]:
    call = value.call
    if call is not None and call.output is value and _width(call):
        return [HeadTerm(call, scale)]
    if value.operation in _LINEAR_OPERATIONS:
        return _terms(value.sources[0], scale)
    if len(value.arguments) != 2:
        return []
    left, right = value.arguments
    if value.operation in _DIVISIONS and isinstance(right, int | float):
        return _terms(left, scale / right)
    if value.operation in _PRODUCTS and isinstance(right, int | float):
        return _terms(left, scale * right)
    if value.operation in ADDITIONS and len(value.sources) == 2:
        # A shortcut from one operand to the other makes this a residual block, not a pair of heads.
        first, second = _terms(left, scale), _terms(right, scale)
        is_residual = left.depends_on(right) or right.depends_on(left)
        return first + second if first and second and not is_residual else []
    return []


def _width(call: Call) -> int:
    """Returns the number of outputs of a linear layer or a pointwise convolution, and 0 for any other module."""
    module = call.module
    if isinstance(module, nn.Conv2d) and module.kernel_size == module.stride == (1, 1) and module.groups == 1:
        return module.out_channels
    return module.out_features if isinstance(module, nn.Linear) else 0
