"""Record features, logits and block states in one forward pass."""

import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.activations import Activations, as_tensor
from trajkern.models.borrow import borrowed, unwrap
from trajkern.models.head import head_weights
from trajkern.models.outputs import block_output, model_output, tensors_in
from trajkern.models.structure import Structure, Tap, find_structure, named_module
from trajkern.models.trace import Call, trace

_probe_lock = threading.Lock()


class Recorder:
    """Runs an unmodified model and returns its `Activations`, in float32 on the model's device.

    The first call also traces the model on a small probe, to find its blocks and head. Calls may come from several
    threads. Between calls the model carries no hook, and every submodule is in the mode it had.

    Args:
        model: any module that takes one batch of images.
        layers: names from `model.named_modules()` to record in place of the native blocks.
    """

    def __init__(self, model: nn.Module, layers: Sequence[str] | None = None) -> None:
        self.model = unwrap(model)
        _check_recordable(self.model)
        self._requested = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
        for name in self._requested or ():
            named_module(self.model, name)
        self._pass: _Pass | None = None

    def __call__(self, inputs: Any) -> Activations:
        images = self._to_model(as_tensor(inputs, "inputs"))
        run = self._pass or self._probe(images)
        if len(images) == 0:  # many models cannot reshape an empty batch
            return run(images.new_zeros((1, *images.shape[1:])))[:0]
        return run(images)

    @property
    def layers(self) -> list[str] | None:
        """The names of the recorded blocks; None until the first call has found them."""
        return [tap.name for tap in self._pass.structure.states] if self._pass else self._requested

    @property
    def head(self) -> tuple[Tensor, Tensor] | None:
        """A float32 copy of (W, b) with logits = features @ W.T + b, or None for a model with no head."""
        terms = self._structure("head").head
        with torch.inference_mode(False):
            return head_weights(terms) if terms else None

    @property
    def final_norm(self) -> nn.LayerNorm | None:
        """The LayerNorm that a plain transformer applies to its class token after the last block."""
        return self._structure("final_norm").final_norm

    @property
    def device(self) -> torch.device:
        """Where the model is now."""
        return self._first_weight().device

    def _first_weight(self) -> Tensor:
        weights = itertools.chain(self.model.parameters(), self.model.buffers())
        weight = next((weight for weight in weights if weight.is_floating_point()), None)
        return torch.empty(0) if weight is None else weight

    def _to_model(self, images: Tensor) -> Tensor:
        if images.ndim < 2:
            raise ValueError(f"inputs must be a batch, such as (N, 3, H, W), not of shape {tuple(images.shape)}")
        weight = self._first_weight()
        # Only a copy away from the host is safe to use without waiting for it.
        return images.to(weight.device, weight.dtype, non_blocking=weight.device.type == "cuda")

    def _structure(self, wanted: str) -> Structure:
        if self._pass is None:
            raise RuntimeError(f"{wanted} is found by running the model: call the recorder on a batch first")
        return self._pass.structure

    def _probe(self, images: Tensor) -> "_Pass":
        with _probe_lock, torch.inference_mode(False):
            if self._pass is None:
                try:
                    traced = trace(self.model, images)
                except (RuntimeError, ValueError) as error:
                    if images.ndim == 4 and not images.shape[3] <= 4 < images.shape[1]:
                        raise
                    raise ValueError(
                        f"the model failed on inputs of shape {tuple(images.shape)}; "
                        "a batch of images has shape (N, channels, height, width)"
                    ) from error
                self._pass = _Pass(self.model, find_structure(traced, self._requested), images.ndim)
            return self._pass


class _Pass:
    """The forward pass, with everything that does not change between calls worked out beforehand."""

    def __init__(self, model: nn.Module, structure: Structure, input_rank: int) -> None:
        self.model = model
        self.structure = structure
        self.input_rank = input_rank
        self.modules = list(model.modules())
        self.taps = {(tap.call.module, tap.call.repeat): tap for tap in structure.states + structure.head_taps}
        self.head_calls = {term.call for term in structure.head}

    def __call__(self, images: Tensor) -> Activations:
        if images.ndim != self.input_rank:
            raise ValueError(f"inputs must be a batch with {self.input_rank} axes, not of shape {tuple(images.shape)}")
        repeats: Counter[nn.Module] = Counter()
        outputs: dict[Call, Tensor] = {}
        head_inputs: dict[Call, Tensor] = {}

        def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            tap = self.taps.get((module, repeats[module]))
            repeats[module] += 1
            if tap is not None and (tensor := block_output(output)) is not None:
                outputs[tap.call] = tap.pooling(tensor)
                if tap.call in self.head_calls:
                    head_inputs[tap.call] = tap.pooling(next(tensors_in((args, kwargs))))

        def recorded(tap: Tap) -> Tensor:
            if tap.call not in outputs:
                raise RuntimeError(f"layer {tap.name!r} no longer runs: the model changed after its first pass")
            return outputs[tap.call]

        structure = self.structure
        with borrowed(self.modules, after={module: record for module, _ in self.taps}):
            returned = self.model(images)
            states = [recorded(tap) for tap in structure.states]
            if structure.output_pooling is not None:
                result = model_output(returned)
                assert result is not None
                return Activations(structure.output_pooling(result), None, states)
            terms = [
                recorded(tap) if scale == 1 else recorded(tap) * scale
                for tap, (_, scale) in zip(structure.head_taps, structure.head, strict=True)
            ]
            features = [head_inputs[term.call] for term in structure.head]
            joined = features[0] if len(features) == 1 else torch.cat(features, dim=1)
            return Activations(joined, sum(terms[1:], terms[0]), states)


def _check_recordable(model: nn.Module) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model runs no hooks: pass the nn.Module that it was made from")
    if _argument_names(model)[:1] == ["input_ids"]:
        towers = [name for name, child in model.named_children() if _argument_names(child)[:1] == ["pixel_values"]]
        advice = f"pass its image tower, model.{towers[0]}" if towers else "pass an image model"
        raise TypeError(f"{type(model).__name__} takes text: {advice}")


def _argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)
