"""Says what a recorder should give, from hooks of its own and from block names that the product may not use."""

import re
from functools import partial

import torch
from torch import nn

from trajkern.models import Recorder

POOL = {
    "mean": lambda x, _: x.flatten(1, -2).mean(1),  # with channels last
    "maps": lambda x, _: x.flatten(2).mean(2) if x.ndim > 3 else x.mean(1),  # with channels first, or else tokens
    "patches": lambda x, model: x[:, getattr(model, "num_prefix_tokens", 1) :].mean(1),
    "class_token": lambda x, _: x[:, 0],
    "last_token": lambda x, _: x[:, -1],
}


def run_with_own_hooks(model, inputs, blocks, pool):
    """Returns the model's output, and the name and state of each outermost block, in the order that they ran.

    `blocks` has patterns for class names or paths. One that ends in `:mean` overrides `pool`, and one that ends
    in `:skip` hides a module. A path may name a block inside another.
    """
    rows, states, handles, outer = len(next(iter(inputs.values()))), [], [], []

    def keep(name, how, module, args, output):
        tensors = [output] if isinstance(output, torch.Tensor) else output
        state = next(tensor for tensor in tensors if len(tensor) == rows)
        states.append((name, POOL[how](state, model).clone()))

    for name, module in model.named_modules():
        for pattern, _, how in (block.partition(":") for block in blocks.split()):
            is_outermost = re.fullmatch(pattern, type(module).__name__) and not name.startswith(tuple(outer))
            if is_outermost or re.fullmatch(pattern, name):
                outer.append(f"{name}.")
                if how != "skip":
                    handles.append(module.register_forward_hook(partial(keep, name, how or pool)))
                break
    with torch.no_grad():
        output = model(**inputs)
    for handle in handles:
        handle.remove()
    return output, states


def assert_close(got, wanted):
    """Compares relative to the size of `wanted`, which must not have vanished."""
    scale = wanted.abs().max()
    assert 0 < scale < torch.inf
    torch.testing.assert_close(got / scale, wanted / scale, atol=2e-4, rtol=0)


def check_states(model, inputs, blocks, pool):
    """Asserts that the states are the blocks' outputs, and returns the recorder, its result and the model's output."""
    recorder = Recorder(model)
    recorded = recorder(**inputs)
    output, states = run_with_own_hooks(model, inputs, blocks, pool)
    found, blocks = [layer.partition("#")[0] for layer in recorder.layers], [name for name, _ in states]
    assert found == blocks, f"extra: {sorted({*found} - {*blocks})}, missing: {sorted({*blocks} - {*found})}"
    for got, (_, wanted) in zip(recorded.states, states, strict=True):
        assert_close(got, wanted)
    return recorder, recorded, output


def check_classifier(model, inputs, blocks, pool, linear=True):
    recorder, recorded, output = check_states(model, inputs, blocks, pool)
    assert_close(recorded.logits, getattr(output, "logits", output))
    assert recorded.features.shape != recorded.logits.shape
    if linear:
        assert_close(nn.functional.linear(recorded.features, *recorder.head), recorded.logits)
    else:
        assert recorder.head is None
    return recorder, recorded
