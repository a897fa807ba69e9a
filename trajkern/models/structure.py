"""Decides, once for each model, what to record and how."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from trajkern.core.errors import hint
from trajkern.models.blocks import find_blocks, residual_blocks
from trajkern.models.head import HeadTerm, find_head
from trajkern.models.layout import choose_pooling
from trajkern.models.pooling import Pooling
from trajkern.models.trace import TRACE_ROWS, Call, Trace

_LISTED_CANDIDATES = 40


@dataclass(frozen=True)
class Tap:
    """Names one call of a module whose output is recorded, and says how to pool that output."""

    name: str
    call: Call
    pooling: Pooling


@dataclass(frozen=True)
class Structure:
    """Says which calls give a model's states and its logits."""

    states: list[Tap]
    head: list[HeadTerm]
    head_taps: list[Tap]  # one per term; a pointwise layer's input pools like its output
    output_pooling: Pooling | None  # for a model with no head
    final_norm: nn.LayerNorm | None


def find_structure(trace: Trace, layers: Sequence[str] | None) -> Structure:
    """Finds the head, and the native blocks or else the named `layers`."""
    head = find_head(trace)
    blocks = _name_blocks(trace, head) if layers is None else [(name, _named_call(trace, name)) for name in layers]
    states = [_tap(trace, name, call) for name, call in blocks]
    head_taps = [_tap(trace, term.call.name, term.call) for term in head]
    output_pooling = None if head else choose_pooling(trace, trace.output, "the model")
    return Structure(states, head, head_taps, output_pooling, _final_norm(trace, states))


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


def _tap(trace: Trace, name: str, call: Call) -> Tap:
    if call.output is None:
        raise ValueError(f"layer {name!r} returns no tensor computed from the input; {_candidates(trace)}")
    return Tap(name, call, choose_pooling(trace, call.output, f"layer {name!r}"))


def _name_blocks(trace: Trace, head: list[HeadTerm]) -> list[tuple[str, Call]]:
    logits = [term.call.output.index for term in head if term.call.output]
    found = dict.fromkeys(map(_with_batch_axis, find_blocks(trace)))
    blocks = [call for call in found if call.output and not any(call.output.index >= i for i in logits)]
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


def _final_norm(trace: Trace, states: list[Tap]) -> nn.LayerNorm | None:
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
