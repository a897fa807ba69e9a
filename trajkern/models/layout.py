"""Chooses how to pool an output, from where the trace says that its batch, channels and learned tokens are."""

from trajkern.models.pooling import Pooling
from trajkern.models.trace import ADDITIONS, CONCATENATIONS, TRACE_ROWS, Trace, Value


def choose_pooling(trace: Trace, value: Value, name: str) -> Pooling:
    """Chooses the class token where the model has one and reads it, and otherwise the mean over positions."""
    shape = value.shape
    if len(shape) == 2 and shape[0] == TRACE_ROWS:
        return Pooling()
    # Some transformers run as (tokens, batch, width).
    batch_axis = 1 if len(shape) == 3 and shape[0] != TRACE_ROWS else 0
    channel_axis = _channel_axis(trace, value)
    if len(shape) < 3 or shape[batch_axis] != TRACE_ROWS or channel_axis in (None, batch_axis):
        raise ValueError(
            f"cannot pool the output of {name}: for {TRACE_ROWS} inputs it has shape {shape}, "
            "with no batch axis or no channel axis"
        )
    spatial_axes = tuple(axis for axis in range(len(shape)) if axis not in (batch_axis, channel_axis))
    if len(shape) > 3 or not _has_leading_tokens(trace, value, shape[spatial_axes[0]]):
        return Pooling(spatial_axes)
    first_patch = first_averaged_token(trace, shape[spatial_axes[0]])
    return Pooling(spatial_axes, class_token=not first_patch, first_patch=first_patch)


def _channel_axis(trace: Trace, value: Value) -> int | None:
    """Returns the channel axis. Where a reshape lost it, as a channel shuffle does, the earlier layout counts."""
    earlier = (step for step in reversed(trace.leading_to(value)) if step.channel_axis is not None)
    return next((step.channel_axis for step in earlier if len(step.shape) == len(value.shape)), None)


def _has_leading_tokens(trace: Trace, value: Value, tokens: int) -> bool:
    """Tells whether learned tokens were put before the patches on the way to `value`, making `tokens` in all."""
    joins = [step for step in trace.leading_to(value) if step.operation in CONCATENATIONS]
    insertions = [step for step in joins if len(step.shape) == 3 and None in step.arguments[0]]
    return bool(insertions) and insertions[0].arguments[0][0] is None and tokens in insertions[-1].shape[:2]


def first_averaged_token(trace: Trace, tokens: int) -> int:
    """Returns k if the model pools `x[:, k:]` after its last block and ignores `x[:, 0]`, and otherwise 0."""
    picks: list[object] = []
    for step in trace.leading_to(trace.output):
        if step.sources and len(step.sources[0].shape) == 3 and step.sources[0].shape[1] == tokens:
            if step.operation in ADDITIONS:
                picks = []
            elif step.operation == "getitem" and isinstance(step.arguments[1], tuple):
                picks.extend(step.arguments[1][1:2])
    starts = [pick.start if isinstance(pick, slice) else pick for pick in picks]
    return min((start if isinstance(start, int) and start > 0 else 0 for start in starts), default=0)
