"""Collects the states, features and logits of one forward pass from the modules' hooks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from trajkern.core.activations import Activations
from trajkern.models.masked_pooling import Padding
from trajkern.models.masks import Masks
from trajkern.models.patch_grids import PatchBlocks
from trajkern.models.patches import PatchPaths
from trajkern.models.pooling import Pooling
from trajkern.models.readings import MapReading
from trajkern.models.structure import Structure, Tap
from trajkern.models.trace import Call
from trajkern.ops import full_precision
from trajkern.ops.paths import StateBuffer


class Outputs(NamedTuple):
    """Holds the fields of `Activations` while they are still attached to autograd."""

    features: Tensor
    logits: Tensor | None
    states: list[Tensor]
    readings: dict[str, list[Tensor]]
    real: Tensor | None = None  # the main input's positions that are not padding

    @property
    def path(self) -> list[Tensor]:
        return [tensor.detach() for tensor in (*self.states, self.features)]

    def detached(self) -> Activations:
        return Activations(self.features, self.logits, self.states, readings=self.readings)

    def for_scoring(self) -> Activations:
        """Returns the same without checking each state, which is a detached float32 matrix by its making."""
        acts = Activations(self.features, self.logits, readings=self.readings)
        if any(state.shape[0] != self.features.shape[0] for state in self.states):
            return self.detached()  # which names the state
        acts.states = self.states or None
        return acts


class TrackedBlock(NamedTuple):
    """Holds a block's output, its place in the graph and its real positions, as they were when the block returned."""

    values: Tensor
    edge: GradientEdge
    real: Tensor | None


class Taps:
    """Indexes the recorded calls of a structure by their modules."""

    def __init__(self, structure: Structure, modules: Sequence[nn.Module]) -> None:
        self.structure = structure
        self.by_call = {(tap.call.module, tap.call.repeat): tap for tap in structure.states + structure.head_taps}
        self.modules = list(dict.fromkeys(module for module, _ in self.by_call))
        self.head_calls = {term.call for term in structure.head}
        self.blocks = {tap.call: block for block, tap in enumerate(structure.states)}
        self.widths = [tap.pooling.width(tap.call.output.shape) for tap in structure.states if tap.call.output]
        # These states are the mean of all that their call returns, which needs no step between the hook and the kernel.
        self.means = {
            key: (tap.pooling.mean, self.blocks[tap.call], tap.call)
            for key, tap in self.by_call.items()
            if tap.call not in self.head_calls
            and tap.pooling.spatial_axes
            and tap.pooling == Pooling(tap.pooling.spatial_axes)
        }
        is_per_token = structure.output_pooling is not None and structure.output_pooling.spatial_axes
        vocabulary = _vocabulary_layer(modules) if is_per_token else None
        self.to_vocabulary = None if vocabulary in self.modules else vocabulary
        self.overwrites_features: bool | None = None  # unknown until a pass has been watched


class Collector:
    """Serves one pass. Its hooks pool each output at once, since the model may then overwrite or free it.

    A pass that is given `scored`, its main input, is for results that are not kept. It pools unpadded states into one
    buffer, and copies neither the features nor the logits unless it must. `patches` has the blocks of each
    `PatchPaths` among `maps`, and `shape` is that of the images. `tracked`, if given, receives every block's output.
    """

    def __init__(
        self,
        taps: Taps,
        padding: Padding | None,
        masks: Masks | None,
        maps: Sequence[MapReading],
        scored: Tensor | None = None,
        patches: Sequence[PatchBlocks] = (),
        shape: Sequence[int] = (),
        tracked: dict[Call, TrackedBlock] | None = None,
    ) -> None:
        self._tracked = tracked
        self.taps, self.masks, self.maps = taps, masks, maps
        self._cells: dict[PatchBlocks, dict[Call, Tensor]] = {blocks: {} for blocks in patches}
        self._reduced = [reading for reading in maps if not isinstance(reading, PatchPaths)]
        self._shape = shape
        self._padding, self._is_scored, self._buffer = padding, scored is not None, None
        if scored is not None and masks is None and taps.widths:
            with torch.inference_mode(False):  # as the pass is
                self._buffer = StateBuffer(scored.shape[0], taps.widths, scored.device)
        self._versions: list[tuple[Tensor, int]] = []
        self._shares_features = False
        self._repeats = dict.fromkeys(taps.modules, 0)
        self._outputs: dict[Call, Tensor] = {}
        self._head_inputs: dict[Call, Tensor] = {}
        self._summaries: dict[tuple[MapReading, Call], Tensor] = {}
        self._last_hidden: Tensor | None = None

    @property
    def before(self) -> dict[nn.Module, Callable[..., None]]:
        hooks = dict(self.masks.hooks) if self.masks else {}
        if self.taps.to_vocabulary is not None:
            hooks[self.taps.to_vocabulary] = self._note_last_hidden
        return hooks

    @property
    def after(self) -> dict[nn.Module, Callable[..., None]]:
        return dict.fromkeys(self.taps.modules, self._record)

    def add(self, tap: Tap, given: Tensor | None, tensor: Tensor) -> None:
        """Pools the output of a recorded call. Only a head's layer comes with the input that it was `given`."""
        call, masks = tap.call, self.masks
        if given is not None:
            self._head_inputs[call] = self._features(tap, given)
            if not self.taps.structure.own_logits or call in self.taps.blocks:
                self._outputs[call] = self._pool_for_head(tap, tensor)
        elif self._buffer:
            self._outputs[call] = tap.pooling.into(tensor, self._buffer, self.taps.blocks[call])
        else:
            tensor = masks.dense(tensor) if masks else tensor
            self._outputs[call] = self._pool(tap.pooling, call.module, tensor.detach())
        for blocks, cells in self._cells.items():
            if call in blocks.leading:
                cells[call] = blocks.cells(tap, tensor.detach(), self._shape)
        if call in self.taps.blocks and (self._reduced or self._tracked is not None):
            self._summarise(tap, tensor)

    def add_pooled(self, tap: Tap, given: Tensor | None, tensor: Tensor) -> None:
        """Takes what `add` would have made."""
        self._outputs[tap.call] = tensor
        if given is not None:
            self._head_inputs[tap.call] = given

    def outputs(self, returned: Any) -> Outputs:
        """Returns the results of the pass, given what the model returned."""
        structure = self.taps.structure
        states = _recorded(structure.states, self._outputs)
        readings = {
            reading.key: [
                self._summaries[reading, tap.call] for tap in structure.states[-1 if reading.last_block_only else 0 :]
            ]
            for reading in self._reduced
        }
        readings |= {blocks.reading.key: blocks.paths(cells, self._shape) for blocks, cells in self._cells.items()}
        if structure.output_pooling is not None:
            result = structure.output(returned)
            if self._last_hidden is not None and self._last_hidden.shape[:-1] == result.shape[:-1]:
                result = self._last_hidden
            is_ready = self._is_scored and _is_ready(result)
            features = result if is_ready else self._pool(structure.output_pooling, None, result)
            return Outputs(features, None, states, readings)
        parts = _recorded(structure.head_taps, self._head_inputs)
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if structure.own_logits:
            return Outputs(features, structure.output.logits(returned, copy=not self._is_scored), states, readings)
        pairs = zip(_recorded(structure.head_taps, self._outputs), structure.head, strict=True)
        terms = [term if scale == 1 else term * scale for term, (_, scale) in pairs]
        return Outputs(features, sum(terms[1:], terms[0]), states, readings)

    def lost_features(self) -> bool:
        """Tells, after the pass, whether the model overwrote features that were not copied. Later passes copy them."""
        is_overwritten = any(tensor._version != version for tensor, version in self._versions)
        if self._versions and not self.taps.overwrites_features:
            self.taps.overwrites_features = is_overwritten
        return is_overwritten and self._shares_features

    def _summarise(self, tap: Tap, tensor: Tensor) -> None:
        real = self.masks.at(tap.call.module, tap.pooling.positions(tensor)) if self.masks else None
        if self._tracked is not None:
            edge = get_gradient_edge(tensor.requires_grad_())  # a frozen model on token ids has no graph yet
            self._tracked[tap.call] = TrackedBlock(tensor.detach().clone(), edge, real)
        is_last = tap.call is self.taps.structure.states[-1].call
        if readings := [reading for reading in self._reduced if is_last or not reading.last_block_only]:
            with full_precision():
                maps = tap.pooling.as_maps(tensor.detach())
                for reading in readings:
                    summary = reading.reduce(maps) if real is None else reading.reduce_real(maps, real.flatten(1))
                    self._summaries[reading, tap.call] = summary

    def _features(self, tap: Tap, given: Tensor) -> Tensor:
        if given.ndim == 2 and not torch.compiler.is_compiling() and not given.is_inference():
            self._versions.append((given, given._version))
            if self._is_scored and self.taps.overwrites_features is False and _is_ready(given):
                self._shares_features = True
                return given
        return self._pool_for_head(tap, given)

    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        repeat = self._repeats[module]
        self._repeats[module] = repeat + 1
        if (buffer := self._buffer) and not self._reduced and (found := self.taps.means.get((module, repeat))):
            mean, block, call = found
            is_kept = self._cells and any(call in blocks.leading for blocks in self._cells)
            if not is_kept and buffer.pool_natively(mean, output, block):
                self._outputs[call] = buffer.states[block]
                return
        tap = self.taps.by_call.get((module, repeat))
        if tap is not None and (tensor := tap.output_of(output)) is not None:
            self.add(tap, tap.input_of(args, kwargs) if tap.call in self.taps.head_calls else None, tensor)

    def _note_last_hidden(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._last_hidden = args[0]

    def _pool(self, pooling: Pooling, module: nn.Module | None, tensor: Tensor) -> Tensor:
        if self.masks and self._padding:
            return self._padding.pool(self.masks, pooling, module, tensor)
        return pooling(tensor)

    def _pool_for_head(self, tap: Tap, tensor: Tensor) -> Tensor:
        return self._pool(tap.pooling, None, tensor) if tap.skips_padding else tap.pooling(tensor)


def _is_ready(tensor: Tensor) -> bool:
    """Tells whether the kernels can read the tensor as it is. On a CPU, strides could change a product's last bit."""
    is_matrix = tensor.ndim == 2 and tensor.dtype is torch.float32
    return is_matrix and (tensor.is_contiguous() or (tensor.is_cuda and tensor.stride(1) == 1))


def _recorded(taps: Sequence[Tap], tensors: dict[Call, Tensor]) -> list[Tensor]:
    try:
        return [tensors[tap.call] for tap in taps]
    except KeyError:
        name = next(tap.name for tap in taps if tap.call not in tensors)
        raise RuntimeError(f"layer {name!r} no longer runs: the model changed after its first pass") from None


def _vocabulary_layer(modules: Sequence[nn.Module]) -> nn.Module | None:
    """Returns a language model's last layer. Its input makes the features, as its output is far too wide for them."""
    models: list[Any] = [module for module in modules if getattr(type(module), "main_input_name", "") == "input_ids"]
    return models[0].get_output_embeddings() if models else None
