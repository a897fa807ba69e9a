"""Runs one forward pass with hooks, and the further passes that perturbations need."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.models.head import head_logits
from trajkern.models.hooks import eval_with_hooks
from trajkern.models.inputs import Inputs
from trajkern.models.masked_pooling import Padding, may_be_padded
from trajkern.models.masks import Masks
from trajkern.models.pooling import Pooling
from trajkern.models.readings import MapReading, Perturbation
from trajkern.models.structure import Structure, Tap
from trajkern.models.trace import Call
from trajkern.ops import full_precision


class Outputs(NamedTuple):
    """Holds the fields of `Activations` while they are still attached to autograd."""

    features: Tensor
    logits: Tensor | None
    states: list[Tensor]
    readings: dict[str, list[Tensor]]

    @property
    def path(self) -> list[Tensor]:
        return [tensor.detach() for tensor in (*self.states, self.features)]

    def detached(self) -> Activations:
        return Activations(self.features, self.logits, self.states, readings=self.readings)


class Forward:
    """Runs a model whose structure is known. All that stays the same between calls is worked out beforehand."""

    padding: Padding | None = None  # made by the first batch that may be padded
    to_vocabulary: nn.Module | None = None

    def __init__(self, model: nn.Module, structure: Structure, input_rank: int, maps: Sequence[MapReading]) -> None:
        self.model = model
        self.structure = structure
        self.input_rank = input_rank
        self.maps = maps if structure.states else ()
        self.modules = list(model.modules())
        self.taps = {(tap.call.module, tap.call.repeat): tap for tap in structure.states + structure.head_taps}
        self.head_calls = {term.call for term in structure.head}
        self.summarised = {tap.call for tap in structure.states if maps}
        if structure.output_pooling is not None and structure.output_pooling.spatial_axes:
            self.to_vocabulary = _vocabulary_layer(self.modules)

    def __call__(self, inputs: Inputs, *, gradients: bool = False, summarise: bool = True) -> Outputs:
        if (main := inputs.main).ndim != self.input_rank:
            raise ValueError(f"inputs must be a batch with {self.input_rank} axes, not of shape {tuple(main.shape)}")
        if not may_be_padded(inputs):
            return self._run(inputs, None, gradients=gradients, summarise=summarise)
        padding = self.padding = self.padding or Padding(self.model, self.structure)
        padding.learn(inputs, lambda call, masks: self._run(call, masks).path)
        masks = padding.masks_for(inputs)
        outputs = self._run(inputs, masks, gradients=gradients, summarise=summarise)
        if (real := masks.of_input) is not None and summarise:
            padding.check(lambda call: self._run(call, padding.masks_for(call)).path, inputs, real, outputs.path)
        return outputs

    def _run(self, inputs: Inputs, masks: Masks | None, *, gradients: bool = False, summarise: bool = False) -> Outputs:
        repeats: Counter[nn.Module] = Counter()
        outputs: dict[Call, Tensor] = {}
        head_inputs: dict[Call, Tensor] = {}
        summaries: dict[Call, list[Tensor]] = {}

        def pool(pooling: Pooling, module: nn.Module | None, tensor: Tensor) -> Tensor:
            return self.padding.pool(masks, pooling, module, tensor) if masks and self.padding else pooling(tensor)

        def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            tap = self.taps.get((module, repeats[module]))
            repeats[module] += 1
            if tap is None or (tensor := tap.output_of(output)) is None:
                return
            if tap.call in self.head_calls:
                as_model = partial(pool, tap.pooling, None) if tap.skips_padding else tap.pooling
                head_inputs[tap.call], outputs[tap.call] = as_model(tap.input_of(args, kwargs)), as_model(tensor)
            else:
                tensor = masks.dense(tensor) if masks else tensor
                outputs[tap.call] = pool(tap.pooling, module, tensor.detach() if gradients else tensor)
            if summarise and tap.call in self.summarised:
                with full_precision():
                    maps = tap.pooling.as_maps(tensor.detach())
                    real = masks.at(module, tap.pooling.positions(tensor)) if masks else None
                    summaries[tap.call] = [
                        reading.reduce(maps) if real is None else reading.reduce_real(maps, real.flatten(1))
                        for reading in self.maps
                    ]

        def recorded(tap: Tap) -> Tensor:
            if tap.call not in outputs:
                raise RuntimeError(f"layer {tap.name!r} no longer runs: the model changed after its first pass")
            return outputs[tap.call]

        structure = self.structure
        after: dict[nn.Module, Callable[..., None]] = {module: record for module, _ in self.taps}
        last_hidden: list[Tensor] = []
        if self.to_vocabulary is not None:
            after.setdefault(self.to_vocabulary, lambda _, args, *__: last_hidden.append(args[0]))
        with eval_with_hooks(self.modules, after, masks.hooks if masks else None, gradients=gradients):
            with structure.fixing_noise():
                returned = self.model(*inputs.args, **inputs.kwargs)
            states = [recorded(tap) for tap in structure.states]
            readings = {
                reading.key: [summaries[tap.call][number] for tap in structure.states]
                for number, reading in enumerate(self.maps if summarise else ())
            }
            if structure.output_pooling is not None:
                result = structure.output(returned)
                if last_hidden and last_hidden[-1].shape[:-1] == result.shape[:-1]:
                    result = last_hidden[-1]
                return Outputs(pool(structure.output_pooling, None, result), None, states, readings)
            terms = [
                recorded(tap) if scale == 1 else recorded(tap) * scale
                for tap, (_, scale) in zip(structure.head_taps, structure.head, strict=True)
            ]
            features = [head_inputs[term.call] for term in structure.head]
            joined = features[0] if len(features) == 1 else torch.cat(features, dim=1)
            logits = structure.output.logits(returned) if structure.own_logits else sum(terms[1:], terms[0])
            return Outputs(joined, logits, states, readings)

    def perturbing(
        self, inputs: Inputs, perturbations: Sequence[Perturbation], head: tuple[Tensor, Tensor] | None
    ) -> Outputs:
        """Runs the ordinary pass, and then one with the main input perturbed for each perturbation.

        The gradients come from the first pass. They are taken for that input alone, so the model's weights get none.
        """
        check_perturbable(inputs)
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd refuses tensors that were made in inference mode.
            inputs = inputs.map(lambda tensor: tensor.detach().clone())
            leaf = inputs.main.requires_grad_()
            outputs = self(inputs.map(Tensor.clone), gradients=True)  # a model may write to its input
            logits = _logits(outputs, head)
            if not logits.requires_grad:
                raise RuntimeError("odin and adascale need a gradient, but the model runs under no_grad or detaches")
            distinct = {perturbation.temperature_of_margin: perturbation for perturbation in perturbations}
            gradients = {
                key: torch.autograd.grad(perturbation.objective(logits), leaf, retain_graph=number < len(distinct))[0]
                for number, (key, perturbation) in enumerate(distinct.items(), 1)
            }
            for perturbation in perturbations:
                step = perturbation.step(gradients[perturbation.temperature_of_margin], self.model)
                moved = self(inputs.with_main(leaf.detach() + step), summarise=False)
                kept = moved.features if perturbation.keeps == "features" else _logits(moved, head)
                outputs.readings[perturbation.key] = [kept]
        return outputs


def _vocabulary_layer(modules: Sequence[nn.Module]) -> nn.Module | None:
    """Returns a language model's last layer. Its input makes the features, as its output is far too wide for them."""
    models: list[Any] = [module for module in modules if getattr(type(module), "main_input_name", "") == "input_ids"]
    return models[0].get_output_embeddings() if models else None


def check_perturbable(inputs: Inputs) -> None:
    if not inputs.main.is_floating_point():
        raise ValueError(
            f"odin and adascale move the input along a gradient, which {inputs.main.dtype} inputs such as token ids "
            "do not have: choose another detector"
        )


def _logits(outputs: Outputs, head: tuple[Tensor, Tensor] | None) -> Tensor:
    if head is not None:
        return head_logits(outputs.features, head)
    if outputs.logits is None:
        raise MissingInputError("odin and adascale need logits, but the model has no head: pass head=(W, b)")
    return outputs.logits
