"""Checks on real inputs what the trace has only inferred, and corrects the structure where it does not hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trajkern.core.cautions import caution
from trajkern.core.devices import on_scoring_device
from trajkern.models.collector import Outputs
from trajkern.models.forward import Forward
from trajkern.models.head import SQUASHES, FoundHead, find_any_head, head_weights
from trajkern.models.hooks import eval_with_hooks
from trajkern.models.inputs import Inputs
from trajkern.models.legacy import legacy_structure, rules_differ
from trajkern.models.noise import FixedNoise
from trajkern.models.structure import Structure, find_structure
from trajkern.models.trace import Trace

_CHECKED_ROWS = 2
_NOTABLE_CHANGE = 0.02  # above what dynamic quantisation, with its one scale for a batch, gives
_LEAST_TOLERANCE = 2e-3  # a few roundings of TensorFloat-32, which GPUs use for float32 convolutions


def verified_forward(
    trace: Trace, layers: Sequence[str] | None, inputs: Inputs, build: Callable[[Structure], Forward], *, legacy: bool
) -> Forward:
    """Finds the structure, and tries it on the first rows of `inputs`.

    Args:
        trace: The model's trace.
        layers: The layers to record, or None for the native blocks.
        inputs: The first batch.
        build: A function that makes the pass for a structure.
        legacy: Whether to record as the first releases did, for a scorer that one of them fitted.
    """
    model_name = type(trace.root.module).__name__
    structure = legacy_structure(trace, layers) if legacy else find_structure(trace, layers, find_any_head(trace))
    if inputs.main.is_meta or (inputs.main.is_cuda and torch.cuda.is_current_stream_capturing()):
        return build(structure)  # no value can be read
    rows = inputs.map_rows(lambda rows: rows[:_CHECKED_ROWS]) if len(inputs.main) else inputs.repeat_first(1)
    run, noise = build(structure), FixedNoise()
    first, output = _run(run, rows, noise)
    tolerance = max(_LEAST_TOLERANCE, 4 * torch.finfo(trace.output.dtype).eps if output.is_floating_point() else 0)

    # One more pass shows that the first row's answer depends neither on chance nor on the row beside it.
    alone = _first_row(_run(run, rows.repeat_first(len(rows.main)), FixedNoise(seed=1))[0])
    is_repeated = _agree(_first_row(first), alone, tolerance)
    if not is_repeated:
        is_repeated = _agree(first, _run(run, rows, FixedNoise(seed=1))[0], tolerance)
        if is_repeated and not _agree(_first_row(first), alone, max(tolerance, _NOTABLE_CHANGE)):
            caution(
                f"{model_name}'s answer for an input depends on the others in its batch, and so does the score, so "
                "the false-alarm rate may not hold. Look for a batch norm without running statistics, a transformer "
                "or recurrent layer that lacks batch_first=True, or a mean or maximum over the whole batch"
            )
    is_random = noise.skipped_dropout or not is_repeated
    if legacy:
        if is_random:
            caution(f"{model_name} is random even in eval mode, so its scores vary from call to call: fit a new Scorer")
        return run
    if not (is_repeated or _agree(first, _run(run, rows, FixedNoise())[0], tolerance)):
        caution(
            f"{model_name} is random even in eval mode, or changes as it runs: the same input gives another answer "
            "on each call, and so another score. Switch that off in the model before you fit"
        )
    elif is_random:
        caution(
            f"{model_name} is random even in eval mode. So that an input has one score, it is run without dropout and "
            "with the same random numbers each time. To avoid that, switch off its masking, sampling or dropout"
        )

    if structure.is_linear and not _gives_output(trace, first, output, tolerance):
        structure = find_structure(trace, layers, FoundHead())
    elif structure.is_linear and not _reproduces_logits(structure, first, tolerance):
        structure = replace(structure, is_linear=False)
    if is_random or noise.drew_noise:
        structure = replace(structure, noise={})
    if rules_differ(trace, layers, structure):
        structure = replace(structure, is_corrected=True)
    return run if structure is run.structure else build(structure)


def _run(run: Forward, rows: Inputs, noise: FixedNoise) -> tuple[Outputs, Tensor]:
    """Returns what one pass records, and the model's own output."""
    returned: list[Any] = []
    # A model may write to its input, and a NaN would hide a difference.
    rows = rows.with_main(rows.main.nan_to_num(0, 0, 0)).map(lambda tensor: tensor.detach().clone())
    with eval_with_hooks(run.modules, after={run.model: lambda *arguments: returned.append(arguments[-1])}), noise:
        recorded = run(rows, summarise=False)
    return recorded, run.structure.output(returned[-1])


def _first_row(outputs: Outputs) -> Outputs:
    logits = None if outputs.logits is None else outputs.logits[:1]
    return Outputs(outputs.features[:1], logits, [state[:1] for state in outputs.states], {})


def _agree(first: Outputs, second: Outputs, tolerance: float) -> bool:
    pairs = zip(*([each.features, each.logits, *each.states] for each in (first, second)), strict=True)
    return all(_is_close(a, b, a, tolerance) for a, b in pairs if a is not None)


def _gives_output(trace: Trace, recorded: Outputs, output: Tensor, tolerance: float) -> bool:
    """Tells whether logits from before a final softmax or sigmoid give what the model returns."""
    logits, operation = recorded.logits, trace.output.operation
    assert logits is not None
    if operation not in SQUASHES:
        return True  # the logits are then the output itself
    squashed = logits.sigmoid() if operation == "sigmoid" else getattr(logits, operation)(1)
    # Rounding grows with the logits.
    return _is_close(squashed, output.reshape(logits.shape), 1 + logits.abs().amax(), tolerance)


def _reproduces_logits(structure: Structure, recorded: Outputs, tolerance: float) -> bool:
    (weight, bias), features, logits = head_weights(structure.head), recorded.features, recorded.logits
    assert logits is not None
    if weight.shape != (logits.shape[1], features.shape[1]):
        return False
    weight, bias, features, logits = map(on_scoring_device, (weight, bias, features, logits))
    # Rounding errors follow the size of the sums' terms, even where those cancel.
    size = (features.double().square() @ weight.double().square().T).sqrt() + bias.abs() + logits.abs()
    return _is_close(linear(features, weight, bias), logits, size, tolerance)


def _is_close(first: Tensor, second: Tensor, size: Tensor, tolerance: float) -> bool:
    """Compares two tensors, relative to `size`. A NaN passes, since it is reported where it is scored."""
    first, second, size = map(on_scoring_device, (first, second, size))
    return first.shape == second.shape and not (first.double() - second).norm() > tolerance * size.double().norm()
