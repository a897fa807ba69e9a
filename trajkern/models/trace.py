"""Traces one forward pass: which modules ran inside which, and how each tensor came from the input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from trajkern.models.hooks import eval_with_hooks
from trajkern.models.inputs import Inputs
from trajkern.models.noise import FixedNoise
from trajkern.models.outputs import Path, declares_no_logits, is_detections, model_output, tensors_by_path, tensors_in

# Two rows, because a batch axis of length one can be neither told from other axes nor kept by `squeeze`.
TRACE_ROWS = 2

ADDITIONS = ("add", "iadd", "radd")
CONCATENATIONS = ("cat", "concat")
_CHANNELS_FIRST = {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "batch_norm", "group_norm", "instance_norm"}
_CHANNELS_LAST = {"linear", "embedding", "multi_head_attention_forward"}
_PERMUTATIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"}
# These read only the shape or dtype of a tensor: of their first argument, and of their second.
_FACTORIES = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "zeros_like", "ones_like", "full_like"}
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


@dataclass(eq=False)
class Value:
    """Describes a tensor that depends on the model's input, and the operation that made it."""

    index: int  # in order of execution
    operation: str
    arguments: tuple[Any, ...]  # with a Value for each tensor that depends on the input, and None for other tensors
    sources: list[Value] = field(repr=False)
    shape: tuple[int, ...]
    channel_axis: int | None
    call: Call | None = field(repr=False)  # the innermost one that was running
    lineage: int = field(repr=False)  # bit i is set if this is value i or depends on it
    dtype: torch.dtype = torch.float32

    def depends_on(self, other: Value) -> bool:
        return bool(self.lineage >> other.index & 1)


@dataclass(eq=False)
class Call:
    """Describes one call of one module."""

    name: str
    module: nn.Module = field(repr=False)
    repeat: int  # how often the module had been called before
    parent: Call | None = field(repr=False)
    newest_input: int  # index of the newest Value among its arguments
    children: list[Call] = field(default_factory=list, repr=False)
    output: Value | None = None
    output_index: int = 0  # among the tensors that it returns

    def descendants(self) -> Iterator[Call]:
        for child in self.children:
            yield child
            yield from child.descendants()


@dataclass
class Trace:
    root: Call
    values: list[Value]
    output: Value
    is_embedding: bool  # the model itself says that its output is not logits
    outputs: dict[Path, Value] = field(default_factory=dict)  # all that the model returns
    output_path: Path = ()
    usual_path: Path = ()  # of the output that names and ranks alone would pick

    def leading_to(self, value: Value) -> list[Value]:
        """Returns `value` and all that it depends on, in order of execution."""
        return [step for step in self.values if value.depends_on(step)]


def trace(model: nn.Module, example: Inputs | Tensor) -> Trace:
    """Runs `model` on copies of the first row of `example`, with zeros for a floating main input.

    Token ids, masks and sizes keep their values, since zeros may not be valid for them.
    """
    inputs = (Inputs((example,)) if isinstance(example, Tensor) else example).repeat_first(TRACE_ROWS)
    if inputs.main.is_floating_point():
        inputs.main.zero_()
    names = {module: name for name, module in model.named_modules()}
    tracer = _Tracer(names, inputs)
    hookable = [module for module in names if not isinstance(module, torch.jit.ScriptModule)]
    before, after = dict.fromkeys(hookable, tracer.enter), dict.fromkeys(hookable, tracer.leave)
    with eval_with_hooks(list(names), after=after, before=before), FixedNoise(), tracer:
        returned = model(*inputs.args, **inputs.kwargs)

    if is_detections(returned):
        raise TypeError(
            f"{type(model).__name__} returns a list of boxes for each image, and pads and resizes its inputs itself: "
            "pass model.backbone, with images that are resized and normalised as model.transform does"
        )
    result = model_output(returned)
    if result is None or result not in tracer.latest:
        raise TypeError(f"the model returned {type(returned).__name__}, with no tensor computed from its input")
    outputs = {path: tracer.latest[tensor] for path, tensor in tensors_by_path(returned) if tensor in tracer.latest}
    usual = next(path for path, value in outputs.items() if value is tracer.latest[result])
    is_embedding = declares_no_logits(returned)
    path = usual if is_embedding or usual[-1:] == ("logits",) else _main_output(outputs, usual)
    return Trace(tracer.calls[0], tracer.values, outputs[path], is_embedding, outputs, path, usual)


def _main_output(outputs: dict[Path, Value], usual: Path) -> Path:
    """Passes over an auxiliary head, which leaves the model earlier, and over features that come before logits."""
    first = outputs[usual]
    if ("out",) in outputs:  # torchvision's segmentation models
        return ("out",)
    if len(first.shape) > 2:
        alike = [path for path, value in outputs.items() if value.shape == first.shape and not first.depends_on(value)]
        return max([usual, *alike], key=lambda path: outputs[path].lineage.bit_count())
    for path, value in outputs.items():
        if value.operation == "linear" and value.depends_on(first) and value.shape[1:] < first.shape[1:]:
            return path
    return usual


class _Tracer(TorchFunctionMode):
    def __init__(self, names: dict[nn.Module, str], inputs: Inputs) -> None:
        super().__init__()
        self.names = names
        self.calls: list[Call] = []
        self.running: Call | None = None
        self.repeats: Counter[nn.Module] = Counter()
        self.values: list[Value] = []
        self.latest = WeakTensorKeyDictionary()  # an in-place operation gives the same tensor a new Value
        for name, tensor in inputs.tensors.items():
            # Masks, positions and sizes only steer the computation.
            is_data = tensor.is_floating_point() and tensor.shape[:1] == (TRACE_ROWS,) and "mask" not in name
            if is_data or tensor is inputs.main:
                self._add(tensor, "input", (), [], 1 if tensor.ndim == 4 else None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        newest_input = max((value.index for value in self._values_in((args, kwargs))), default=-1)
        call = Call(self.names[module], module, self.repeats[module], self.running, newest_input)
        self.repeats[module] += 1
        if self.running is not None:
            self.running.children.append(call)
        self.calls.append(call)
        self.running = call

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        assert self.running is not None
        values = [self.latest.get(tensor) for tensor in tensors_in(output)]
        # TNT's blocks return their pixels first, with the patches folded into the batch.
        folds_batch = bool(values) and values[0] is not None and TRACE_ROWS not in values[0].shape[:2]
        with_rows = (index for index, value in enumerate(values) if value and TRACE_ROWS in value.shape[:2])
        self.running.output_index = next(with_rows, 0) if folds_batch else 0
        self.running.output = values[self.running.output_index] if values else None
        self.running = self.running.parent

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operation = getattr(func, "__name__", "").strip("_")  # `add_` and `__add__` are both `add`
        sources = self._values_in(args[:1] if operation in _CONVERSIONS else (args, kwargs))
        if sources and operation not in _FACTORIES:
            arguments = self._describe((*args, *kwargs.values()))
            for tensor in tensors_in(args[0] if operation == "setitem" else result):
                if operation in _PERMUTATIONS:
                    axis = _permuted_axis(sources[0], lambda marker: func(marker, *args[1:], **kwargs))
                else:
                    axis = _channel_axis(operation, sources, tuple(tensor.shape))
                self._add(tensor, operation, arguments, sources, axis)
        return result

    def _add(
        self, tensor: Tensor, operation: str, arguments: tuple[Any, ...], sources: list[Value], axis: int | None
    ) -> None:
        index = len(self.values)
        lineage = 1 << index
        for source in sources:
            lineage |= source.lineage
        value = Value(
            index, operation, arguments, sources, tuple(tensor.shape), axis, self.running, lineage, tensor.dtype
        )
        self.values.append(value)
        self.latest[tensor] = value

    def _values_in(self, arguments: Any) -> list[Value]:
        return [self.latest[tensor] for tensor in tensors_in(arguments) if tensor in self.latest]

    def _describe(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(self._describe(item) for item in argument)
        return self.latest.get(argument) if isinstance(argument, Tensor) else argument


def _permuted_axis(source: Value, permute: Callable[[Tensor], Tensor]) -> int | None:
    """Follows the channel axis through a permutation, by permuting a tensor in which only that axis is long."""
    if source.channel_axis is None:
        return None
    marker = torch.empty([2 if axis == source.channel_axis else 1 for axis in range(len(source.shape))])
    return permute(marker).shape.index(2)


def _channel_axis(operation: str, sources: list[Value], shape: tuple[int, ...]) -> int | None:
    """Returns a result's channel axis. Layers with weights fix it, and other operations keep it where it was."""
    if operation in _CHANNELS_FIRST:
        return 1
    if operation in _CHANNELS_LAST:
        return len(shape) - 1
    for source in reversed(sources):
        axis = source.channel_axis
        if axis is None:
            continue
        channels = source.shape[axis]
        if axis == len(source.shape) - 1 and shape[-1:] == (channels,):
            return len(shape) - 1
        if axis < len(shape) and (shape[axis] == channels or operation in CONCATENATIONS):
            return axis
    return len(shape) - 1 if operation in ("layer_norm", "rms_norm") else None
