"""Records features, logits and block states in one forward pass."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.devices import on_scoring_device, scoring_device
from trajkern.core.forking import fork_safe_lock
from trajkern.core.tensors import as_tensor
from trajkern.models.casting import needs_floats
from trajkern.models.compiled import CompiledModel
from trajkern.models.forward import Forward
from trajkern.models.head import head_weights
from trajkern.models.hooks import unwrap
from trajkern.models.inputs import Inputs
from trajkern.models.legacy import RULES
from trajkern.models.precision import autocast, checked_precision
from trajkern.models.readings import FurtherPass, MapReading, Reading
from trajkern.models.signature import Signature, parameter_names
from trajkern.models.structure import Structure, named_module
from trajkern.models.trace import trace
from trajkern.models.verify import verified_forward

_trace_lock = fork_safe_lock()


class Recorder:
    """Runs an unmodified model on a batch, and returns its `Activations`.

    The first call also traces the model on two inputs, to find its blocks and its head. Calls may come from
    several threads. Between calls the model carries no hook, and every submodule is in the mode that it had.
    A model under `torch.compile` stays compiled, or else a warning says why not.

    Args:
        model: Any module that takes a batch.
        layers: Names from `model.named_modules()` to record in place of the native blocks.
        readings: What else to compute, as a detector's `readings` lists it.
        precision: "bfloat16" or "float16" runs the model under autocast, and "float32" switches autocast off. With
            None, the caller's autocast applies.

    Raises:
        TypeError: The model is not a module, is TorchScript, or has two towers or a decoder beside its encoder, or a
            layer or a reading has a wrong type.
        ValueError: The model has no layer of a given name, or the precision is unknown.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 2))
        >>> recorder = Recorder(model)
        >>> acts = recorder(torch.rand(6, 3, 5, 5))
        >>> recorder.layers, [tuple(state.shape) for state in acts.states], tuple(acts.logits.shape)
        (['0', '1'], [(6, 4), (6, 8)], (6, 2))
    """

    _has_model = True
    precision: str | None = None

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[str] | None = None,
        readings: Iterable[Reading] = (),
        *,
        precision: str | None = None,
    ) -> None:
        self.precision = checked_precision(precision)
        readings = list(readings)
        if unknown := [reading for reading in readings if not isinstance(reading, Reading)]:
            raise TypeError(f"readings must come from a detector's `readings`, but one is {unknown[0]!r}")
        readings = list({reading.key: reading for reading in readings}.values())
        self._maps = [reading for reading in readings if isinstance(reading, MapReading)]
        self.perturbations = [reading for reading in readings if isinstance(reading, FurtherPass)]
        self.model = unwrap(model)
        _check_recordable(self.model)
        self._requested = None if layers is None else [layers] if isinstance(layers, str) else list(layers)
        for name in self._requested or ():
            named_module(self.model, name)
        self.signature = Signature(self.model)
        self._needs_floats: dict[torch.dtype, bool] = {}
        self._rules = RULES  # a loaded scorer sets those that it was fitted by
        self._pass: Forward | None = None
        # Scoring has its own graphs, so that the batch sizes of a fit do not make them dynamic.
        self._compiled, self._compiled_for_scoring = CompiledModel(model), CompiledModel(model, for_scoring=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled none of these.
        vars(self).update({"signature": Signature(state["model"]), "_needs_floats": {}, "_rules": 1} | state)
        if "_compiled" not in state:
            self._compiled, self._compiled_for_scoring = CompiledModel(self.model), CompiledModel(self.model, True)

    def __call__(
        self, inputs: Any = None, head: Any = None, *args: Any, perturb: bool = True, **kwargs: Any
    ) -> Activations:
        """Runs the model on one batch, in eval mode. It is called as the model is.

        Args:
            inputs: The model's first input, as a tensor or an array, or a dict of its inputs. Inputs are moved to the
                model's device, and floating ones get its dtype.
            head: A pair (W, b) whose logits the perturbations follow, in place of the model's own. Anything else in
                this place is the model's second input.
            *args: The model's further inputs.
            perturb: Whether to compute the readings that need a gradient or further passes.
            **kwargs: The model's inputs by name, such as `attention_mask`.

        Returns:
            The features, logits, states and readings, in float32 on `scoring_device`.

        Raises:
            TypeError: No input is a tensor or an array.
            ValueError: The inputs are not a batch, no blocks are found, or a layer's output cannot be pooled.
            MissingInputError: A perturbation needs logits, and there is no head.
            RuntimeError: A recorded layer no longer runs, or a perturbation gets no gradient.
        """
        if args or not isinstance(head, tuple | list | None):
            head, args = None, (head, *args)
        if isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], Tensor) and not args:
            inputs = as_tensor(inputs, "inputs")
        if inputs is not None or args:
            args = (inputs, *args)
        return self._record(self.signature.bind(*args, **kwargs), head, self.perturbations if perturb else ())

    def for_scoring(self, inputs: Inputs, head: tuple[Tensor, Tensor] | None) -> Activations:
        """Runs the model as a call does, for results that are scored at once and not kept.

        Args:
            inputs: The model's inputs, as `signature.bind` gives them.
            head: A pair (W, b) whose logits the perturbations follow, or None for the model's own.

        Returns:
            Activations whose states may be views of one tensor, which `ops.paths.joined` then returns. The features
            and the logits may be the model's own tensors.
        """
        return self._record(inputs, head, self.perturbations, for_scoring=True)

    def for_fitted(
        self, inputs: Inputs, head: tuple[Tensor, Tensor] | None, readings: Iterable[Reading]
    ) -> Activations:
        """Runs the model as a call does, with the further passes that a detector asks for now that it is fitted.

        Args:
            inputs: The model's inputs, as `signature.bind` gives them.
            head: A pair (W, b) whose logits the further passes follow, or None for the model's own.
            readings: The detector's `readings`.

        Returns:
            The activations.
        """
        return self._record(inputs, head, [reading for reading in readings if isinstance(reading, FurtherPass)])

    @property
    def layers(self) -> list[str] | None:
        """This lists the names of the recorded blocks. Native blocks are None until the first call finds them."""
        return [tap.name for tap in self._pass.structure.states] if self._pass else self._requested

    @property
    def head(self) -> tuple[Tensor, Tensor] | None:
        """This is a float32 copy of (W, b) with logits = features @ W.T + b, or None if no such pair gives them.

        Raises:
            RuntimeError: The recorder has not been called yet.
        """
        structure = self._structure("head")
        with torch.inference_mode(False):
            if not (structure.head and structure.is_linear):
                return None
            weight, bias = map(on_scoring_device, head_weights(structure.head))
            return weight, bias

    @property
    def final_norm(self) -> nn.LayerNorm | None:
        """This is the LayerNorm that a plain transformer applies to its class token after the last block, or None.

        Raises:
            RuntimeError: The recorder has not been called yet.
        """
        return self._structure("final_norm").final_norm

    @property
    def device(self) -> torch.device:
        """This is the device that the model is on now."""
        return self._first_weight().device

    @property
    def scoring_device(self) -> torch.device:
        """This is where the activations go: the model's device, or the CPU if that has no float64, as `mps` has not."""
        return scoring_device(self.device)

    @property
    def _input_rank(self) -> int | None:
        return self._pass.input_rank if self._pass else None

    @property
    def _skips_padding(self) -> bool:
        return bool(self._pass and self._pass.padding and self._pass.padding.changes_pooling)

    def _record(
        self, inputs: Inputs, head: Any, further: Sequence[FurtherPass], *, for_scoring: bool = False
    ) -> Activations:
        call = self._to_model(inputs)
        main = call.main
        with autocast(self.precision, main.device):
            run = self._pass or self._build_pass(call)
            if main.shape[0] == 0:  # many models cannot reshape an empty batch
                return self._record(call.repeat_first(1), head, further)[:0]
            compiled = self._compiled_for_scoring if for_scoring else self._compiled
            if further := [reading for reading in further if not reading.awaits_fit]:
                compiled.warn_if_compiled(run.modules, "the detector takes its gradient, or runs it again")
                if head is not None and not main.is_cpu and head[0].is_cpu:
                    with torch.inference_mode(False):
                        head = (head[0].to(main.device), head[1].to(main.device))
                return run.perturbing(call, further, head).detached()
            if _is_traced(main):
                return run(call).detached()
            outputs = run(call, for_scoring=for_scoring, compiled=compiled)
        return outputs.for_scoring() if for_scoring and (main.is_cpu or main.is_cuda) else outputs.detached()

    def _first_weight(self) -> Tensor:
        # Every call comes here several times, and `parameters()` is slow to start.
        if (first := _first_floating_parameter(self.model)) is not None:
            return first
        weight = next((weight for weight in self.model.buffers() if weight.is_floating_point()), None)
        return torch.empty(0) if weight is None else weight

    def _to_model(self, inputs: Inputs) -> Inputs:
        if (main := inputs.main).ndim < 2:
            raise ValueError(
                f"inputs must be a batch, such as (N, 3, H, W), not of shape {tuple(main.shape)}: for a single input "
                "x, pass x[None]. If these are labels, a fit takes a list of pairs, as in [(inputs, labels)]"
            )
        weight = self._first_weight()
        is_alone = len(inputs.args) == 1 and not inputs.kwargs and inputs.args[0] is main
        if is_alone and main.dtype is weight.dtype and main.device == weight.device:  # the usual call costs little
            return inputs

        def move(tensor: Tensor) -> Tensor:
            dtype = weight.dtype if tensor.is_floating_point() else tensor.dtype
            # Only a copy away from the host is safe to use without waiting for it.
            return tensor.to(weight.device, dtype, non_blocking=weight.device.type == "cuda")

        inputs = inputs.map(move)
        if main.is_floating_point():
            return inputs
        if main.dtype not in self._needs_floats:
            self._needs_floats[main.dtype] = needs_floats(self.model, inputs, weight.dtype)
        return inputs.with_main(inputs.main.to(weight.dtype)) if self._needs_floats[main.dtype] else inputs

    def _untraced(self) -> "Recorder":
        """Returns a copy that traces the model again on its first batch."""
        untraced = copy(self)
        untraced._pass = None
        return untraced

    def _structure(self, wanted: str) -> Structure:
        if self._pass is None:
            raise RuntimeError(f"{wanted} is found by running the model: call the recorder on a batch first")
        return self._pass.structure

    def _build_pass(self, inputs: Inputs) -> Forward:
        images = inputs.main
        with _trace_lock, torch.inference_mode(False):
            if self._pass is None:
                try:
                    traced = trace(self.model, inputs)
                except (RuntimeError, ValueError) as error:
                    may_be_images = images.is_floating_point() and len(inputs.tensors) == 1
                    if not may_be_images or (images.ndim == 4 and not images.shape[3] <= 4 < images.shape[1]):
                        raise
                    raise ValueError(
                        f"the model failed on inputs of shape {tuple(images.shape)}; "
                        "a batch of images has shape (N, channels, height, width)"
                    ) from error
                build = partial(Forward, self.model, input_rank=images.ndim, maps=self._maps)
                run = verified_forward(traced, self._requested, inputs, build, legacy=self._rules < RULES)
                run.find_patches(inputs)
                self._pass = run
            return self._pass


def _is_traced(tensor: Tensor) -> bool:
    """Tells whether this call is being exported or compiled. `is_compiling` alone may speak of another thread."""
    is_exported = type(tensor) is not Tensor and torch.compiler.is_compiling()
    return is_exported or torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()


def _first_floating_parameter(module: nn.Module) -> Tensor | None:
    for weight in module._parameters.values():
        if weight is not None and weight.is_floating_point():
            return weight
    for child in module._modules.values():
        if child is not None and (found := _first_floating_parameter(child)) is not None:
            return found
    return None


def _check_recordable(model: nn.Module) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model runs no hooks: pass the nn.Module that it was made from")
    name, parameters = type(model).__name__, parameter_names(model)
    if "decoder_input_ids" in parameters:
        raise TypeError(f"{name} has an encoder and a decoder, which make two paths: pass model.get_encoder()")
    if parameters[:1] == ["input_ids"] and hasattr(model, "vision_model") and hasattr(model, "text_model"):
        raise TypeError(
            f"{name} compares texts with images: pass its image tower, model.vision_model, or model.text_model"
        )
