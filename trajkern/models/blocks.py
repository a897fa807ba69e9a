"""Finds a model's native blocks in a trace."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from trajkern.models.trace import ADDITIONS, CONCATENATIONS, Call, Trace, Value

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (*_CONVOLUTIONS, nn.Linear)
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_MAX_LAYERS_PER_BLOCK = 4  # the deepest stage of VGG; a container of more holds several blocks


def find_blocks(trace: Trace) -> list[Call]:
    """Returns the blocks in running order, by the first rule that finds two or more. The list may be empty."""
    residual = residual_blocks(trace)
    if len(residual) > 1:
        return residual
    for blocks in (
        _branching_blocks(trace, CONCATENATIONS),
        _sequential_blocks(trace, _CONVOLUTIONS),
        [] if residual else _sequential_blocks(trace, _WEIGHTED),
    ):
        if len(blocks) > 1:
            return blocks
    return residual


def residual_blocks(trace: Trace) -> list[Call]:
    """Returns the modules that add a branch to a shortcut, and their peers that downsample and so lack one."""
    return _branching_blocks(trace, ADDITIONS)


def _branching_blocks(trace: Trace, joins: tuple[str, ...]) -> list[Call]:
    """Returns the outermost modules that branch and rejoin by one of the operations `joins`, and their peers."""
    found = {_enclosing_call(value) for value in trace.values if value.operation in joins and len(value.sources) > 1}
    joining = {call for call in found if call is not None and call.output is not None}
    branching = set(_outermost(trace.root, lambda call: call in joining and not _is_stage(call, joining)))
    # An attention-pooling head has a shortcut too, but unlike the blocks before it returns one vector.
    branching = {call for call in branching if len(_shape(call)) > 2} or branching
    kinds = {type(call.module) for call in branching}
    patterns = {_name_pattern(call) for call in branching}

    def is_block(call: Call) -> bool:
        if call in branching:
            return True
        if call.output is None or any(inner in branching for inner in call.descendants()):
            return False
        is_peer = _name_pattern(call) in patterns and _count(call.descendants(), _WEIGHTED) > 1
        return is_peer or type(call.module) in kinds

    return list(_outermost(trace.root, is_block))


def _enclosing_call(join: Value) -> Call | None:
    """Returns the innermost call that holds both `join` and the point where its operands parted."""
    fork = (join.sources[0].lineage & join.sources[-1].lineage).bit_length() - 1
    call = join.call
    while call is not None and call.newest_input > fork:
        call = call.parent
    return call


def _is_stage(call: Call, joining: set[Call]) -> bool:
    """Tells whether `call` repeats some kind of block, although it has a shortcut of its own."""
    modules = {inner.module for inner in call.descendants() if inner in joining}
    return any(count > 1 for count in Counter(map(type, modules)).values())


def _outermost(call: Call, accept: Callable[[Call], bool]) -> Iterator[Call]:
    for child in call.children:
        if accept(child):
            yield child
        else:
            yield from _outermost(child, accept)


def _name_pattern(call: Call) -> str:
    """Returns the call's name without its numbers, so that `blocks.0.0` and `blocks.3.1` give the same."""
    return re.sub(r"\d+", "", call.name)


def _count(calls: Iterable[Call], kinds: tuple[type[nn.Module], ...]) -> int:
    return sum(isinstance(call.module, kinds) for call in calls)


def _shape(call: Call) -> tuple[int, ...]:
    return call.output.shape if call.output else ()


def _sequential_blocks(trace: Trace, layers: tuple[type[nn.Module], ...]) -> list[Call]:
    """Returns the blocks of a network without branches.

    A block is a module that wraps a few `layers`, or the last norm, activation or pooling after a bare layer.
    """
    listed = {item for module in trace.root.module.modules() if isinstance(module, _CONTAINERS) for item in module}

    def blocks_in(call: Call) -> list[Call]:
        blocks: list[Call] = []
        in_run = False
        for child in call.children:
            if child.output is None:
                continue
            if isinstance(child.module, layers) and child.module in listed:
                blocks.append(child)
                in_run = True
            elif _count(child.descendants(), layers):
                wraps_layer = 0 < _count(child.children, layers) <= _MAX_LAYERS_PER_BLOCK
                blocks.extend([child] if wraps_layer else blocks_in(child))
                in_run = False
            elif in_run and _continues_run(blocks[-1], child):
                blocks[-1] = child
            else:
                in_run = False
        return blocks

    blocks = blocks_in(trace.root)
    while len(blocks) == 1 and blocks[0].children:  # one container holds them all, as in VGG
        blocks = blocks_in(blocks[0])
    return blocks


def _continues_run(previous: Call, call: Call) -> bool:
    """Tells whether `call` belongs to the layer before it. Global pooling does not, since it starts the head."""
    before, after = _shape(previous), _shape(call)
    is_global_pool = isinstance(call.module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d)
    return not is_global_pool and len(after) == len(before) and after[1] == before[1]
