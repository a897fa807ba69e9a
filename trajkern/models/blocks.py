"""Find a model's native blocks in a trace."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from trajkern.models.trace import Call, Trace, Value

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WEIGHTED = (*_CONVOLUTIONS, nn.Linear)
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_LAYERS_PER_LINK = 4  # the deepest stage of VGG; a container of more is the chain itself
ADDITIONS = ("add", "iadd", "radd")


def find_blocks(trace: Trace) -> list[Call]:
    """The blocks in running order, by the first rule that gives a trajectory; empty if the structure is unknown."""
    residual = residual_blocks(trace)
    if len(residual) > 1:
        return residual
    for blocks in (
        _branching_blocks(trace, ("cat", "concat")),
        _chain_links(trace, _CONVOLUTIONS),
        [] if residual else _chain_links(trace, _WEIGHTED),
    ):
        if len(blocks) > 1:
            return blocks
    return residual


def residual_blocks(trace: Trace) -> list[Call]:
    """Modules that add a branch to a shortcut, and their peers that lack the shortcut because they downsample."""
    return _branching_blocks(trace, ADDITIONS)


def _branching_blocks(trace: Trace, joins: tuple[str, ...]) -> list[Call]:
    found = {_enclosing_call(value) for value in trace.values if value.operation in joins and len(value.sources) > 1}
    owners = {call for call in found if call is not None and call.output is not None}
    seeds = set(_outermost(trace.root, lambda call: call in owners and not _is_stage(call, owners)))
    # An attention-pooling head has a shortcut too, but unlike the blocks before it returns one vector.
    seeds = {call for call in seeds if _rank(call) > 2} or seeds
    kinds = {type(call.module) for call in seeds}
    places = {_place(call) for call in seeds}

    def is_block(call: Call) -> bool:
        if call in seeds:
            return True
        if call.output is None or any(inner in seeds for inner in call.descendants()):
            return False
        layers = sum(isinstance(inner.module, _WEIGHTED) for inner in call.descendants())
        return type(call.module) in kinds or (_place(call) in places and layers > 1)

    return list(_outermost(trace.root, is_block))


def _enclosing_call(join: Value) -> Call | None:
    """The innermost call that holds both `join` and the point where its operands parted."""
    fork = (join.sources[0].lineage & join.sources[-1].lineage).bit_length() - 1
    call = join.call
    while call is not None and call.newest_input > fork:
        call = call.parent
    return call


def _is_stage(call: Call, owners: set[Call]) -> bool:
    """Whether `call` repeats some kind of block, although it has a shortcut of its own."""
    modules = {inner.module for inner in call.descendants() if inner in owners}
    return any(count > 1 for count in Counter(map(type, modules)).values())


def _outermost(call: Call, accept: Callable[[Call], bool]) -> Iterator[Call]:
    for child in call.children:
        if accept(child):
            yield child
        else:
            yield from _outermost(child, accept)


def _place(call: Call) -> str:
    """The name without its numbers, which `blocks.0.0` and `blocks.3.1` share."""
    return re.sub(r"\d+", "", call.name)


def _rank(call: Call) -> int:
    return len(call.output.shape) if call.output else 0


def _chain_links(trace: Trace, layers: tuple[type[nn.Module], ...]) -> list[Call]:
    """For a network with no branches: the modules that wrap `layers`, or the last module of each run of them."""
    listed = {item for module in trace.root.module.modules() if isinstance(module, _CONTAINERS) for item in module}

    def links_in(call: Call) -> list[Call]:
        links: list[Call] = []
        in_run = False
        for child in call.children:
            if child.output is None:
                continue
            if isinstance(child.module, layers) and child.module in listed:
                links.append(child)
                in_run = True
            elif any(isinstance(inner.module, layers) for inner in child.descendants()):
                wraps_layer = 0 < sum(isinstance(inner.module, layers) for inner in child.children) <= _LAYERS_PER_LINK
                links.extend([child] if wraps_layer else links_in(child))
                in_run = False
            elif in_run and _continues_run(links[-1], child):
                links[-1] = child
            else:
                in_run = False
        return links

    links = links_in(trace.root)
    while len(links) == 1 and links[0].children:  # one container holds them all, as in VGG
        links = links_in(links[0])
    return links


def _continues_run(previous: Call, call: Call) -> bool:
    """Norms, activations and local pooling belong to the layer before them; global pooling starts the head."""
    assert previous.output is not None
    assert call.output is not None
    is_global_pool = isinstance(call.module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d)
    return not is_global_pool and _rank(call) == _rank(previous) and call.output.shape[1] == previous.output.shape[1]
