"""Runs one forward pass with hooks, and the further passes that some readings need."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trajkern.core.errors import MissingInputError
from trajkern.models.collector import Collector, Outputs, Taps, TrackedBlock
from trajkern.models.compiled import CompiledModel
from trajkern.models.head import head_logits
from trajkern.models.hooks import eval_with_hooks
from trajkern.models.inputs import Inputs
from trajkern.models.masked_pooling import Padding, may_be_padded
from trajkern.models.masks import Masks
from trajkern.models.patch_grids import PatchBlocks
from trajkern.models.patches import PatchPaths
from trajkern.models.readings import FurtherPass, MapReading, Perturbation
from trajkern.models.structure import Structure
from trajkern.models.trace import Call


class Forward:
    """Runs a model whose structure is known. All that stays the same between calls is worked out beforehand."""

    padding: Padding | None = None  # made by the first batch that may be padded
    patches: Sequence[PatchBlocks] = ()

    def __init__(self, model: nn.Module, structure: Structure, input_rank: int, maps: Sequence[MapReading]) -> None:
        self.model = model
        self.structure = structure
        self.input_rank = input_rank
        self.maps = maps if structure.states else ()
        self.modules = list(model.modules())

    @cached_property
    def taps(self) -> Taps:
        return Taps(self.structure, self.modules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("taps", None)  # earlier releases pickled another kind

    def find_patches(self, inputs: Inputs) -> None:
        """Chooses the blocks of each `PatchPaths`, and tries them on the first of `inputs`, which were traced."""
        wanted, main = [reading for reading in self.maps if isinstance(reading, PatchPaths)], inputs.main
        self.patches = [PatchBlocks(reading, self.structure.states, main.shape) for reading in wanted]
        if not wanted or main.is_meta or (main.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        pair = inputs.repeat_first(2)
        for blocks in self.patches:
            key = blocks.reading.key
            blocks.check(pair.main[:1], lambda images: self(pair.with_main(images)).readings[key])  # noqa: B023

    def __call__(
        self,
        inputs: Inputs,
        *,
        gradients: bool = False,
        summarise: bool = True,
        for_scoring: bool = False,
        compiled: CompiledModel | None = None,
        mode: AbstractContextManager[Any] | None = None,
        tracked: dict[Call, TrackedBlock] | None = None,
    ) -> Outputs:
        """Runs the pass, through `compiled` if it can. Results `for_scoring` may share their memory.

        An eager pass runs the model inside `mode`, and puts each block's output in `tracked`.
        """
        if (main := inputs.main).ndim != self.input_rank:
            advice = ": for a single input x, pass x[None]" * (main.ndim == self.input_rank - 1)
            raise ValueError(
                f"inputs must be a batch with {self.input_rank} axes, not of shape {tuple(main.shape)}{advice}"
            )
        maps = self.maps if summarise else ()
        if not may_be_padded(inputs):
            return self._run(inputs, None, maps, gradients, for_scoring, compiled, mode, tracked)
        padding = self.padding = self.padding or Padding(self.model, self.structure)
        padding.learn(inputs, lambda call, masks: self._run(call, masks).path)
        masks = padding.masks_for(inputs)
        outputs = self._run(inputs, masks, maps, gradients, for_scoring, compiled, mode, tracked)
        if (real := masks.of_input) is not None and summarise:
            padding.check(lambda call: self._run(call, padding.masks_for(call)).path, inputs, real, outputs.path)
            return Outputs(outputs.features, outputs.logits, outputs.states, outputs.readings, real)
        return outputs

    def _run(
        self,
        inputs: Inputs,
        masks: Masks | None,
        maps: Sequence[MapReading] = (),
        gradients: bool = False,
        for_scoring: bool = False,
        compiled: CompiledModel | None = None,
        mode: AbstractContextManager[Any] | None = None,
        tracked: dict[Call, TrackedBlock] | None = None,
    ) -> Outputs:
        def eagerly() -> Outputs:
            scored, patches = inputs.main if for_scoring else None, self.patches if maps else ()
            collector = Collector(self.taps, self.padding, masks, maps, scored, patches, inputs.main.shape, tracked)
            with eval_with_hooks(self.modules, collector.after, collector.before, gradients=gradients) as uncompiled:
                if uncompiled and compiled:
                    compiled.warn_of_parts()
                with self.structure.fixing_noise(), mode or nullcontext():
                    returned = self.model(*inputs.args, **inputs.kwargs)
                outputs = collector.outputs(returned)
            return self._run(inputs, masks, maps, gradients) if collector.lost_features() else outputs

        if compiled is None:
            return eagerly()
        return compiled.run(self.modules, inputs, Collector(self.taps, self.padding, masks, maps), eagerly)

    def perturbing(
        self, inputs: Inputs, readings: Sequence[FurtherPass], head: tuple[Tensor, Tensor] | None
    ) -> Outputs:
        """Runs the ordinary pass, and then the further ones that each reading needs.

        Gradients by the input and by the blocks come from the first pass. The model's weights never get one.
        """
        perturbations = [reading for reading in readings if isinstance(reading, Perturbation)]
        if perturbations:
            check_perturbable(inputs)
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd refuses tensors that were made in inference mode.
            inputs = inputs.map(lambda tensor: tensor.detach().clone())
            gradients = any(reading.needs_gradient for reading in readings)
            leaf = inputs.main.detach().requires_grad_(gradients and inputs.main.is_floating_point())
            blocks: dict[Call, TrackedBlock] = {}
            tracked = blocks if any(reading.reads_blocks for reading in readings) else None
            # A model may write to its input.
            outputs = self(inputs.with_main(leaf).map(Tensor.clone), gradients=gradients, tracked=tracked)
            first = FirstPass(self, inputs, outputs, head, blocks)
            for reading in readings:
                if not isinstance(reading, Perturbation):
                    outputs.readings[reading.key] = reading.take(first)
            self._perturb(first, leaf, perturbations)
        return outputs

    def _perturb(self, first: "FirstPass", leaf: Tensor, perturbations: Sequence[Perturbation]) -> None:
        distinct, gradients = {perturbation.objective_key: perturbation for perturbation in perturbations}, {}
        for number, (key, perturbation) in enumerate(distinct.items(), 1):
            followed = with_gradient(first.logits if perturbation.follows == "logits" else first.outputs.features)
            objective = perturbation.objective(followed)
            (gradients[key],) = torch.autograd.grad(objective, leaf, retain_graph=number < len(distinct))
        for perturbation in perturbations:
            step = perturbation.step(gradients[perturbation.objective_key], self.model)
            moved = self(first.inputs.with_main(leaf.detach() + step), summarise=False)
            kept = moved.features if perturbation.keeps == "features" else logits_of(moved, first.head)
            first.outputs.readings[perturbation.key] = [kept]


class FirstPass(NamedTuple):
    """This is the ordinary pass, as a `FurtherPass` is given it. `head` is the fitted one, if there is one."""

    run: Forward
    inputs: Inputs
    outputs: Outputs
    head: tuple[Tensor, Tensor] | None
    blocks: dict[Call, TrackedBlock]

    @property
    def logits(self) -> Tensor:
        return logits_of(self.outputs, self.head)

    def row(self, number: int) -> Inputs:
        """Returns a copy of one input, as a batch of one."""
        return self.inputs.map_rows(lambda tensor: tensor[number : number + 1].clone())


def check_perturbable(inputs: Inputs) -> None:
    if not inputs.main.is_floating_point():
        raise ValueError(
            f"odin, mds-odin and adascale move the input along a gradient, which {inputs.main.dtype} inputs such as "
            "token ids do not have: choose another detector"
        )


def with_gradient(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        raise RuntimeError("detectors like this one need a gradient, but the model runs under no_grad or detaches")
    return tensor


def logits_of(outputs: Outputs, head: tuple[Tensor, Tensor] | None) -> Tensor:
    if head is not None:
        return head_logits(outputs.features, head)
    if outputs.logits is None:
        raise MissingInputError("this detector needs logits, but the model has no head: pass head=(W, b)")
    return outputs.logits
