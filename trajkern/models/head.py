"""Finds the layers that make a model's logits."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trajkern.models.trace import ADDITIONS, TRACE_ROWS, Call, Trace, Value
from trajkern.ops import full_precision

SQUASHES = ("softmax", "log_softmax", "sigmoid")
AVERAGES = ("mean", *(f"{kind}avg_pool{axes}d" for kind in ("", "adaptive_") for axes in (1, 2, 3)))
# Operations between the last layer and the output that keep it linear.
LINEAR_OPERATIONS = {
    *("flatten", "view", "reshape", "squeeze", "contiguous", "clone", "detach", "to", "float", "dropout"),
    *AVERAGES,
}
DIVISIONS = ("div", "truediv", "itruediv", "idiv")
PRODUCTS = ("mul", "rmul", "imul")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SELECTIONS = ("getitem", "select", "unsqueeze", "type_as")
# These may follow a classifier, as a learned temperature does. An activation or a norm marks an embedding instead.
_ADJUSTMENTS = {*ADDITIONS, *DIVISIONS, *PRODUCTS, "sub", "isub", "neg", "sum", "max", "amax", "stack", "masked_fill"}


class HeadTerm(NamedTuple):
    """Describes one term of the logits' sum: `scale` times the output of `call`. Distilled DeiT has two."""

    call: Call
    scale: float


@dataclass(frozen=True)
class FoundHead:
    """Lists the last layers before the logits, whose inputs are the features. A model with no head has none."""

    terms: list[HeadTerm] = field(default_factory=list)
    is_linear: bool = False  # the logits are the sum of the terms


def find_any_head(trace: Trace) -> FoundHead:
    """Walks back from the output to a linear head, or else to the last layers of a head that is not linear."""
    head = _nearest_head(trace)
    # A layer that runs on frames or crops, folded into the batch, has no row of features for each input.
    has_rows = all(call.output and TRACE_ROWS in call.output.shape[:-1][:2] for call, _ in head.terms)
    return head if has_rows else FoundHead()


def _nearest_head(trace: Trace) -> FoundHead:
    if terms := find_head(trace):
        return FoundHead(terms, is_linear=True)
    value = trace.output
    if not _may_be_logits(trace) or value.operation in SQUASHES:
        return FoundHead()
    width = _columns(value)
    is_declared = trace.output_path[-1:] == ("logits",) or getattr(trace.root.module, "num_classes", None) == width
    calls = _last_layers(value, width, is_declared)
    # VOLO adds the best patch's logits to those of its class token.
    on_vectors = [call for call in calls if call.output and len(call.output.shape) == 2]
    return FoundHead([HeadTerm(call, 1.0) for call in on_vectors or calls])


def find_head(trace: Trace) -> list[HeadTerm]:
    """Walks back from the output, and returns the layers that it is linear in. A model with no head has none."""
    if not _may_be_logits(trace):
        return []
    terms = _terms(trace.output.sources[0] if trace.output.operation in SQUASHES else trace.output, 1.0)
    return terms if all(_width(term.call) == _columns(trace.output) for term in terms) else []


def head_weights(terms: list[HeadTerm]) -> tuple[Tensor, Tensor]:
    """Returns (W, b) in float32, such that logits = features @ W.T + b with the terms' inputs joined as features."""
    weights, biases = [], []
    for call, scale in terms:
        assert isinstance(call.module, (nn.Linear, *_CONVOLUTIONS))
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


def steps_after(trace: Trace, call: Call) -> list[Value]:
    """Returns the operations that lead from the output of `call` to the model's."""
    start = call.output
    assert start is not None
    return [step for step in trace.leading_to(trace.output) if step.depends_on(start) and step is not start]


def _may_be_logits(trace: Trace) -> bool:
    return not trace.is_embedding and all(size == 1 for size in trace.output.shape[2:])


def _columns(value: Value) -> int:
    """Returns the number of logits. A single one may have been squeezed away."""
    return value.shape[1] if len(value.shape) > 1 else 1


def _terms(value: Value, scale: float) -> list[HeadTerm]:
    if call := _layer_that_made(value):
        return [HeadTerm(call, scale)]
    if value.operation == "mean" and (stack := value.sources[0]).operation == "stack":
        parts = [_terms(source, scale / len(stack.sources)) for source in stack.sources]
        return [term for part in parts for term in part] if all(parts) else []
    if value.operation in LINEAR_OPERATIONS or value.operation in _SELECTIONS:
        return _terms(value.sources[0], scale)
    if len(value.arguments) != 2:
        return []
    left, right = value.arguments
    if value.operation in DIVISIONS and isinstance(right, int | float):
        return _terms(left, scale / right)
    if value.operation in PRODUCTS and isinstance(right, int | float):
        return _terms(left, scale * right)
    if value.operation in ADDITIONS and len(value.sources) == 2:
        first, second = _terms(left, scale), _terms(right, scale)
        return first + second if first and second and not _is_residual(value) else []
    return []


def _last_layers(output: Value, width: int, is_declared: bool) -> list[Call]:
    """Returns the layers with `width` outputs at which every way back from `output` ends, or else none."""
    found: dict[Value, Call] = {}
    pending, seen = [output], {output}
    while pending:
        value = pending.pop()
        if call := _layer_that_made(value):
            found[value] = call
            continue
        follows_head = value.operation in (*LINEAR_OPERATIONS, *_SELECTIONS, *_ADJUSTMENTS)
        if not value.sources or not (is_declared or (follows_head and not _is_residual(value))):
            return []
        # The other operands of an index or a mask only say where to look.
        sources = value.sources[:1] if value.operation in (*_SELECTIONS, "masked_fill") else value.sources
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    calls = [found[value] for value in sorted(found, key=lambda value: value.index)]
    return calls if all(_width(call) == width for call in calls) else []


def _is_residual(value: Value) -> bool:
    """Tells whether one operand is a shortcut to the other, which makes a residual block and not a pair of heads."""
    first, last = value.sources[0], value.sources[-1]
    return value.operation in ADDITIONS and first is not last and (first.depends_on(last) or last.depends_on(first))


def _layer_that_made(value: Value) -> Call | None:
    call = value.call
    return call if call is not None and call.output is value and _width(call) else None


def _width(call: Call) -> int:
    """Returns the number of outputs of a linear layer or a pointwise convolution, and 0 for any other module."""
    module = call.module
    if isinstance(module, _CONVOLUTIONS) and {*module.kernel_size, *module.stride, module.groups} == {1}:
        return module.out_channels
    return module.out_features if isinstance(module, nn.Linear) else 0
