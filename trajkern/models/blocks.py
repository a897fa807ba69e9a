"""Finds a model's native blocks in a trace."""

import re
from collections import Counter, defaultdict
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


def bare_layers(trace: Trace) -> list[Call]:
    """Returns the hidden layers of a network that applies them one by one, in no block and no container."""
    layers = [call for call in trace.root.descendants() if isinstance(call.module, _WEIGHTED) and call.output]
    convolutions = [call for call in layers if isinstance(call.module, _CONVOLUTIONS)]
    return layers if not convolutions else convolutions if len(convolutions) > 1 else []


def residual_blocks(trace: Trace) -> list[Call]:
    """Returns the modules that add a branch to a shortcut, and their peers that downsample and so lack one."""
    return _branching_blocks(trace, ADDITIONS)


def _branching_blocks(trace: Trace, joins: tuple[str, ...]) -> list[Call]:
    """Returns the outermost modules that branch and rejoin by one of the operations `joins`, and their peers."""
    found = Counter(_enclosing_call(step) for step in trace.values if step.operation in joins and len(step.sources) > 1)
    joining = {call for call in found if call is not None and call.output is not None}
    listed = _listed(trace)
    branching = set(_outermost(trace.root, lambda call: call in joining and not _is_stage(call, joining, listed)))
    branching = _without_other_parts(trace, branching, listed)
    kinds = {type(call.module) for call in branching}
    patterns = {_name_pattern(call) for call in branching}

    def is_block(call: Call) -> bool:
        if call in branching:
            return True
        if call.output is None:
            return False
        if any(inner in branching for inner in call.descendants()):
            # In the first block of VoVNet, the branches part one module further in than in the others.
            is_alike = type(call.module) in kinds and not isinstance(call.module, _CONTAINERS)
            return is_alike and sum(inner in branching for inner in call.descendants()) == 1 and call not in joining
        is_peer = _name_pattern(call) in patterns and _count(call.descendants(), _WEIGHTED) > 1
        return is_peer or type(call.module) in kinds

    blocks = _with_halves_joined(trace, list(_outermost(trace.root, is_block)), listed, found)
    without_encodings = [call for call in blocks if not (call in branching and _is_one_depthwise_convolution(call))]
    return without_encodings if len(without_encodings) > 1 else blocks


def _without_other_parts(trace: Trace, branching: set[Call], listed: set[nn.Module]) -> set[Call]:
    """Leaves out the modules that have a shortcut too, but embed the input or pool."""
    # An attention-pooling head returns one vector or one token, unlike the blocks before it.
    branching = {call for call in branching if len(_shape(call)) > 2} or branching
    branching = {call for call in branching if len(_shape(call)) != 3 or 1 not in _shape(call)[:2]} or branching
    kinds = Counter(type(call.module) for call in branching)
    inputs = {value.index for value in trace.values if value.operation == "input"}

    def is_embedding(call: Call) -> bool:
        is_alone = kinds[type(call.module)] == 1 and call.module not in listed
        return is_alone and (call.newest_input in inputs or _count(call.descendants(), (nn.Embedding,)) > 0)

    blocks = {call for call in branching if not is_embedding(call)}
    return blocks if len(blocks) > 1 else branching


def _is_one_depthwise_convolution(call: Call) -> bool:
    """Tells whether the call is a convolutional position encoding, as in Twins."""
    layers = [inner.module for inner in call.descendants() if isinstance(inner.module, _WEIGHTED)]
    return len(layers) == 1 and isinstance(layers[0], _CONVOLUTIONS) and layers[0].groups == layers[0].in_channels > 1


def _with_halves_joined(
    trace: Trace, blocks: list[Call], listed: set[nn.Module], joins: Counter[Call | None]
) -> list[Call]:
    """Replaces the parts of a block by the block, where they have the shortcuts and it has none, as in T5."""
    found = set(blocks)

    def holds_halves(call: Call) -> bool:
        parts = [inner for inner in call.descendants() if inner in found]
        if len(parts) < 2 or call.module not in listed or any(part.parent is not call for part in parts):
            return False
        if not any(part.module in listed for part in parts):
            return len(set(map(_name_pattern, parts))) > 1  # `mixer` and `mlp`, but not `block1` and `block2`
        return len({type(part.module) for part in parts}) == len(parts) and all(joins[part] == 1 for part in parts)

    by_kind = defaultdict(list)
    for call in trace.root.descendants():
        by_kind[type(call.module)].append(call)
    kinds = {type(call.parent.module) for call in blocks if call.parent and call.parent.output}
    whole = {
        call
        for kind in kinds
        if len(by_kind[kind]) > 1 and not issubclass(kind, _CONTAINERS) and all(map(holds_halves, by_kind[kind]))
        for call in by_kind[kind]
    }
    return list(dict.fromkeys(call.parent if call.parent and call.parent in whole else call for call in blocks))


def _listed(trace: Trace) -> set[nn.Module]:
    """Returns the modules that are items of a container, as repeated blocks usually are."""
    return {item for module in trace.root.module.modules() if isinstance(module, _CONTAINERS) for item in module}


def _enclosing_call(join: Value) -> Call | None:
    """Returns the innermost call that holds both `join` and the point where its operands parted."""
    fork = (join.sources[0].lineage & join.sources[-1].lineage).bit_length() - 1
    call = join.call
    while call is not None and call.newest_input > fork:
        call = call.parent
    return call


def _is_stage(call: Call, joining: set[Call], listed: set[nn.Module]) -> bool:
    """Tells whether `call` repeats some kind of block, although it has a shortcut of its own."""
    modules = {inner.module for inner in call.descendants() if inner in joining}
    if call.module in listed:
        modules &= listed  # a block of DaViT has two position encodings, under names of their own
    else:
        kinds = {type(module) for module in modules if not isinstance(module, _CONTAINERS)}
        modules |= {inner.module for inner in call.children if type(inner.module) in kinds}  # DLA passes a shortcut in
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
    listed = _listed(trace)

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
