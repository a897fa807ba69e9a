"""Decides, once for each model, what to record and how."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trajkern.core.errors import hint
from trajkern.models.blocks import bare_layers, find_blocks, residual_blocks
from trajkern.models.head import AVERAGES, SQUASHES, FoundHead, HeadTerm, find_any_head, steps_after
from trajkern.models.layout import choose_pooling
from trajkern.models.noise import FixedNoise, NoiseCache
from trajkern.models.outputs import OutputReader, block_output, tensors_in, with_batch_axis
from trajkern.models.pooling import Pooling
from trajkern.models.tokens import consistent_pooling
from trajkern.models.trace import TRACE_ROWS, Call, Trace, Value

_LISTED_CANDIDATES = 40


@dataclass(frozen=True)
class Tap:
    """Names one call of a module whose output is recorded, and says how to pool that output."""

    name: str
    call: Call
    pooling: Pooling
    skips_padding: bool = False  # for a head on every token, whose results the model picks or weights by its mask

    def output_of(self, returned: Any) -> Tensor | None:
        """Picks the tensor to pool from what the call returned."""
        tensor = block_output(returned, self.call.output_index)
        return None if tensor is None else self._unsqueezed(tensor)

    def input_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Picks the tensor to pool from the arguments of a head's layer."""
        return self._unsqueezed(next(tensors_in((args, kwargs))))

    def _unsqueezed(self, tensor: Tensor) -> Tensor:
        assert self.call.output is not None
        return with_batch_axis(tensor, len(self.call.output.shape))


@dataclass(frozen=True)
class Structure:
    """Says which calls give a model's states and its logits."""

    states: list[Tap]
    head: list[HeadTerm]
    head_taps: list[Tap]  # one per term; a pointwise layer's input pools like its output
    output_pooling: Pooling | None  # for a model with no head
    final_norm: nn.LayerNorm | None
    # The defaults serve structures that earlier releases pickled.
    output: OutputReader = OutputReader()  # noqa: RUF009
    own_logits: bool = False  # they are the model's output, rather than the sum of the head's terms
    is_linear: bool = True  # logits = features @ W.T + b
    noise: NoiseCache | None = None  # for a model that is random in eval mode
    is_corrected: bool = False  # the first releases recorded something else from the same layers
    compared_ids: tuple[int, ...] = ()  # the tokens that the model looks for in its input, one of which may be padding

    def fixing_noise(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.noise is None else FixedNoise(cache=self.noise)


def find_structure(trace: Trace, layers: Sequence[str] | None, head: FoundHead | None = None) -> Structure:
    """Finds the native blocks or else the named `layers`, and the head unless it is given."""
    head = head or find_any_head(trace)
    native = _native_blocks(trace, head.terms) if layers is None or layers else []
    blocks = _name_blocks(trace, native) if layers is None else [(name, _named_call(trace, name)) for name in layers]
    pool = consistent_pooling(trace, [call.output for call in native if call.output])
    states = [Tap(name, call, pool(_output_of(trace, name, call), f"layer {name!r}")) for name, call in blocks]
    head_taps = [_head_tap(trace, call) for call, _ in head.terms]
    output = OutputReader(trace.output_path, len(trace.output.shape), _lacks_channels(trace.output))
    return Structure(
        states,
        head.terms,
        head_taps,
        None if head.terms else _output_pooling(trace, output),
        final_norm(trace, states),
        output,
        own_logits=trace.output.operation not in SQUASHES,
        is_linear=head.is_linear,
        compared_ids=_compared_ids(trace),
    )


def _compared_ids(trace: Trace) -> tuple[int, ...]:
    found: set[int] = set()
    for step in trace.values:
        if step.sources and len(step.shape) > 1 and not step.sources[0].dtype.is_floating_point:
            if step.operation in ("eq", "ne", "gt"):
                found.update(each for each in step.arguments if isinstance(each, int))
            elif step.operation == "bool":
                found.add(0)
    tables = [module.num_embeddings for module in trace.root.module.modules() if isinstance(module, nn.Embedding)]
    words = max(tables, default=0)
    return tuple(sorted(token for token in found if 0 <= token < words and words > 2))


def named_module(model: nn.Module, name: str) -> nn.Module:
    """Returns the module that `name` or `name#call` refers to."""
    if not isinstance(name, str):
        raise TypeError(f"layers must be names from model.named_modules(), not {type(name).__name__}")
    path = name.partition("#")[0]
    try:
        return model.get_submodule(path)
    except AttributeError:
        names = [name for name, _ in model.named_modules() if name]
        advice = filter(None, [hint(path, names, otherwise=""), _list_candidates(names)])
        raise ValueError(f"the model has no layer {path!r}; {' '.join(advice)}") from None


def _output_of(trace: Trace, name: str, call: Call) -> Value:
    if call.output is None:
        raise ValueError(f"layer {name!r} returns no tensor computed from the input; {_candidates(trace)}")
    return call.output


def _head_tap(trace: Trace, call: Call) -> Tap:
    """Pools the input of a head that runs on every token as the model pools its result, whatever the blocks do."""
    assert call.output is not None
    usual = choose_pooling(trace, call.output, f"layer {call.name!r}")
    if len(call.output.shape) != 3:
        return Tap(call.name, call, usual)
    steps, axis = steps_after(trace, call), usual.spatial_axes[0]
    indices = [step.arguments[1] for step in steps if step.operation == "getitem" and step.sources[0] is call.output]
    pick = indices[0][axis] if indices and isinstance(indices[0], tuple) and len(indices[0]) > axis else None
    if pick == 0:
        return Tap(call.name, call, Pooling((axis,), class_token=True))
    if any(step.operation in AVERAGES for step in steps):
        start = pick.start if isinstance(pick, slice) and isinstance(pick.start, int) else 0
        return Tap(call.name, call, Pooling((axis,), first_patch=max(start, 0)))
    return Tap(call.name, call, usual, skips_padding=True)


def _lacks_channels(value: Value) -> bool:
    """Tells whether the output is one number for each input, or one map whose channel axis was squeezed away."""
    if len(value.shape) < 3 or value.operation != "squeeze":
        return value.shape == (TRACE_ROWS,)
    source = value.sources[0]
    return source.channel_axis == 1 and source.shape == (TRACE_ROWS, 1, *value.shape[1:])


def _output_pooling(trace: Trace, output: OutputReader) -> Pooling:
    if output.lacks_channels:
        return Pooling(tuple(range(2, output.rank + 1)))
    return choose_pooling(trace, trace.output, "the model")


def _native_blocks(trace: Trace, head: list[HeadTerm]) -> list[Call]:
    """Returns the blocks before the logits. Of a segmenter's or a detector's, it keeps those of the backbone."""
    logits = max((term.call.output.index for term in head if term.call.output), default=len(trace.values))
    for find in (find_blocks, bare_layers):
        found = dict.fromkeys(map(_with_batch_axis, find(trace)))
        blocks = [call for call in found if call.output and call.output.index < logits]
        if blocks := [call for call in blocks if all(call is not term.call for term in head)]:
            break
    used = [call for call in blocks if call.output and trace.output.depends_on(call.output)]
    blocks = used if len(used) > 1 else blocks  # the others belong to an auxiliary head
    in_backbone = [call for call in blocks if "backbone" in call.name.split(".")[:2]]
    is_dense = len(trace.output.shape) > 2 and not head and not any("patch_embed" in call.name for call in in_backbone)
    return in_backbone if is_dense and len(in_backbone) > 1 else blocks


def _name_blocks(trace: Trace, blocks: list[Call]) -> list[tuple[str, Call]]:
    if not blocks:
        raise ValueError(
            f"found no repeated blocks in {type(trace.root.module).__name__}, so name the modules to record with "
            f"layers=[...], or pass layers=[] to record features and logits alone; {_candidates(trace)}"
        )
    calls = Counter(call.module for call in trace.root.descendants())
    return [(call.name if calls[call.module] == 1 else f"{call.name}#{call.repeat + 1}", call) for call in blocks]


def _with_batch_axis(call: Call) -> Call:
    """Returns the nearest enclosing call with a batch axis. MobileViT's blocks fold patches into the batch."""
    while call.parent is not None and call.output is not None and TRACE_ROWS not in call.output.shape[:2]:
        call = call.parent
    return call


def _named_call(trace: Trace, name: str) -> Call:
    """Returns the call that a name means: `name#2` is the second call of a module, and `name` is its last."""
    module = named_module(trace.root.module, name)
    calls = [call for call in (trace.root, *trace.root.descendants()) if call.module is module]
    if not calls:
        raise ValueError(f"layer {name!r} does not run in the forward pass; {_candidates(trace)}")
    number = name.partition("#")[2] or str(len(calls))
    if not number.isdecimal() or not 1 <= int(number) <= len(calls):
        raise ValueError(f"layer {name!r} does not exist: the calls of that module are #1 to #{len(calls)}")
    return calls[int(number) - 1]


def final_norm(trace: Trace, states: list[Tap]) -> nn.LayerNorm | None:
    """Returns the LayerNorm after the last block, where every state is a class token."""
    blocks = residual_blocks(trace)
    if not (states and blocks and blocks[-1].output and all(tap.pooling.class_token for tap in states)):
        return None
    last = blocks[-1].output.index
    later = (call.module for call in trace.root.descendants() if call.newest_input >= last)
    return next((module for module in later if isinstance(module, nn.LayerNorm)), None)


def _candidates(trace: Trace) -> str:
    return _list_candidates(call.name for call in trace.root.descendants() if call.output)


def _list_candidates(names: Iterable[str]) -> str:
    """Lists the names in order, leaving out the deepest when there are too many."""
    unique = list(dict.fromkeys(names))
    shallowest = set(sorted(unique, key=lambda name: name.count("."))[:_LISTED_CANDIDATES])
    listed = ", ".join(name for name in unique if name in shallowest) or "none"
    return f"candidates: {listed}" + (f" and {len(unique) - len(shallowest)} more" if unique[len(shallowest) :] else "")
