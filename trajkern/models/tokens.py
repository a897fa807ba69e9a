"""Pools all blocks of a model one way, although a class token may come late, or be split off and put back."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trajkern.models.layout import choose_pooling, first_averaged_token
from trajkern.models.pooling import Pooling
from trajkern.models.trace import CONCATENATIONS, Trace, Value


def consistent_pooling(trace: Trace, blocks: list[Value]) -> Callable[[Value, str], Pooling]:
    """Returns a function like `choose_pooling`, under which the outputs of the native `blocks` all pool alike.

    It does not depend on which layers are recorded, so naming the native blocks gives the same states.
    """
    poolings = {}
    for value in blocks:
        with suppress(ValueError):  # reported if this block is recorded
            poolings[value] = choose_pooling(trace, value, "")
    if len({(pooling.class_token, pooling.first_patch) for pooling in poolings.values()}) < 2:
        return partial(choose_pooling, trace)
    all_have_it = all(_starts_with_class_token(trace, value, pooling) for value, pooling in poolings.items())
    last, last_pooling = list(poolings.items())[-1]
    first_patch = first_averaged_token(trace, last.shape[last_pooling.spatial_axes[0]]) if all_have_it else 0

    def choose(value: Value, name: str) -> Pooling:
        pooling = choose_pooling(trace, value, name)
        if all_have_it and _starts_with_class_token(trace, value, pooling):
            return Pooling(pooling.spatial_axes, class_token=not first_patch, first_patch=first_patch)
        return Pooling(pooling.spatial_axes)

    return choose


def _starts_with_class_token(trace: Trace, value: Value, pooling: Pooling) -> bool:
    """Tells whether learned tokens were put first, perhaps again after the patches alone were pooled, as in PiT."""
    if len(pooling.spatial_axes) != 1:
        return False
    steps = [step for step in trace.leading_to(value) if step.operation in CONCATENATIONS]
    if not any(step.arguments[0][0] is None and len(step.shape) == 3 for step in steps):
        return False
    tokens = value.shape[pooling.spatial_axes[0]]

    def prepends(step: Value) -> bool:
        first, axis = step.arguments[0][0], step.shape.index(tokens)
        return first is None or 2 * first.shape[axis] <= tokens

    return any(prepends(step) for step in steps if tokens in step.shape[:-1])
