"""Finds the padding masks of a forward pass, and brings them to the positions of a block's output."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from trajkern.models.inputs import Inputs
from trajkern.models.mask_forms import KNOWN_MASKS, masked_axes
from trajkern.models.signature import parameter_names


class Mask(NamedTuple):
    """Holds a boolean mask that is True at real positions, and the module that got it."""

    real: Tensor
    owner: nn.Module


class MaskedModules:
    """Lists the modules of a model that may be told of padding. A wrapper passes its mask on to one of them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters = dict(_mask_takers(model))
        self.inside = {module: set(module.modules()) for module in self.parameters}
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        self.embeddings = [module for module in embeddings if module.padding_idx is not None]
        # Hugging Face marks the attention layers that look only backwards.
        causal = {module for module in model.modules() if vars(module).get("is_causal") is True}
        self.causal = {module for module in model.modules() if causal and not causal.isdisjoint(module.modules())}


class Masks:
    """Collects the masks of one pass through its `hooks`. Those that were `tried` on the model come first."""

    def __init__(self, modules: MaskedModules, inputs: Inputs, tried: Sequence[Tensor]) -> None:
        self._modules, self._main, self._tried = modules, inputs.main, tried
        self._passed: list[Mask] = []
        self._implied: list[Mask] = []
        for name, lengths in inputs.tensors.items():
            if name.endswith(("lengths", "lens")) and lengths.shape == self._main.shape[:-1] == lengths.shape[:1]:
                positions = torch.arange(self._main.shape[1], device=lengths.device)
                if not lengths.is_floating_point():
                    self._implied.append(Mask(positions < lengths[:, None], modules.model))
        self.hooks: dict[nn.Module, Callable[..., None]] = {
            **dict.fromkeys(modules.parameters, self._note_arguments),
            **dict.fromkeys(modules.embeddings, self._note_token_ids),
        }

    @property
    def of_input(self) -> Tensor | None:
        """This is the mask of the main input's own positions, if there is one."""
        masks = (*self._tried, *(mask.real for mask in self._passed + self._implied))
        return next((mask for mask in masks if masked_axes(self._main, mask)), None)

    def at(self, module: nn.Module | None, positions: tuple[int, ...]) -> Tensor | None:
        """Returns the (N, *positions) mask for the output of `module`, or of the model if that is None."""
        if all(size == 1 for size in positions):
            return None
        if module is None and self._main.ndim > 3 and len(positions) == 1:
            return None  # an image model returns a sequence of objects, not of positions
        masks = [mask.real for mask in self._passed if module is None or self._is_nested(module, mask.owner)]
        masks = [*self._tried, *reversed(masks), *(mask.real for mask in self._implied)]
        masks = [mask for mask in masks if mask.ndim == len(positions) + 1]
        if (exact := next((mask for mask in masks if mask.shape[1:] == positions), None)) is not None or not masks:
            return exact
        if len(positions) == 1 and positions[0] > masks[0].shape[1] and positions[0] < 2 * masks[0].shape[1] + 8:
            return pad(masks[0], (positions[0] - masks[0].shape[1], 0), value=True)  # learned tokens come first
        return interpolate(masks[0][:, None].float(), positions)[:, 0] > 0

    def dense(self, output: Tensor) -> Tensor:
        """Restores the padding that `nn.TransformerEncoder` leaves out between its layers."""
        if not output.is_nested:
            return output
        return output.to_padded_tensor(0.0, (*self._passed[-1].real.shape, output.size(-1)))

    def _is_nested(self, module: nn.Module, owner: nn.Module) -> bool:
        return module in self._modules.inside[owner] or any(owner is inner for inner in module.modules())

    def _note_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(self._modules.parameters[module], args, strict=False)) | kwargs
        for name, (form, axes) in KNOWN_MASKS.items():
            mask = arguments.get(name)
            if isinstance(mask, Tensor) and mask.ndim == axes and mask.shape[0] == self._main.shape[0]:
                self._passed.append(Mask(mask != 0 if form == "nonzero" else mask == 0, module))

    def _note_token_ids(self, module: nn.Embedding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A model that is given no mask says by `padding_idx` which token is padding.
        if args and args[0].ndim == 2 and args[0].shape == self._main.shape and not self._implied:
            self._implied.append(Mask(args[0] != module.padding_idx, self._modules.model))


def _mask_takers(module: nn.Module, *, is_root: bool = True) -> Iterator[tuple[nn.Module, list[str]]]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    names = parameter_names(module)
    if is_root or not KNOWN_MASKS.keys().isdisjoint(names):
        yield module, names
    if "src_key_padding_mask" not in names:  # a hook inside torch's encoder would switch off its fast path
        for child in module.children():
            yield from _mask_takers(child, is_root=False)
