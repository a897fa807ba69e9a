"""Pools the outputs of a pass over their real positions, and leaves padding out."""

from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor, nn

from trajkern.core.cautions import caution
from trajkern.core.errors import PaddingWarning
from trajkern.models.inputs import Inputs
from trajkern.models.mask_forms import KNOWN_MASKS, Form, possible_forms, read_mask
from trajkern.models.mask_trials import FAR_LESS, IGNORED, MaskedPass, causal_outputs, is_padding_id, leak
from trajkern.models.masks import MaskedModules, Masks
from trajkern.models.padding import PaddingCheck
from trajkern.models.pooling import Pooling
from trajkern.models.structure import Structure


class Padding:
    """Holds what is known about a model's padding from one pass to the next."""

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        self.modules = MaskedModules(model)
        # Rounding alone moves a 16-bit model's states by about 1% from one batch shape to another.
        self.check = PaddingCheck(0.05 if any(weight.itemsize < 4 for weight in model.parameters()) else 0.01)
        self.changes_pooling = False
        self._forms: dict[str, Form | None] = {}
        self._untried_ids = structure.compared_ids
        self._padding_ids: list[int] = []
        self._pooled = [*(tap.call.module for tap in structure.states), model]
        taps = [*structure.states, *(tap for tap in structure.head_taps if tap.skips_padding)]
        poolings = filter(None, [*(tap.pooling for tap in taps), structure.output_pooling])
        self._may_be_causal = not self.modules.causal and any(len(each.spatial_axes) == 1 for each in poolings)

    def learn(self, inputs: Inputs, path: Callable[[Inputs, Masks], list[Tensor]]) -> None:
        """Finds out, once each, what marks padding and which blocks are causal. `path` runs a pass."""
        main, tensors = inputs.main, inputs.tensors
        is_text = main.ndim == 2 and not main.is_floating_point()
        if not is_text and len(tensors) == 1:
            return
        if torch.compiler.is_compiling() or main.is_meta or (main.is_cuda and torch.cuda.is_current_stream_capturing()):
            return

        def run(call: Inputs, real: Tensor) -> list[Tensor]:
            return path(call, Masks(self.modules, call, [real]))

        for name, tensor in tensors.items():
            forms = [] if name in self._forms else possible_forms(name, tensor, main)
            if forms and read_mask(forms[0], tensor, main).shape[-1] > 1:
                self._forms[name] = self._form_of(run, inputs, name, forms)
        if not is_text or main.shape[1] < 2:
            return
        if self._untried_ids and not self._has_mask(tensors):
            self._padding_ids = [token for token in self._untried_ids if is_padding_id(run, inputs, token)]
            self._untried_ids = ()
        if self._may_be_causal:
            path(inputs, masks := self.masks_for(inputs))
            real = torch.ones_like(main, dtype=torch.bool) if masks.of_input is None else masks.of_input
            if (found := causal_outputs(run, inputs, real)) is not None:
                self.modules.causal = set(compress(self._pooled, found))
                self._may_be_causal = False

    def _form_of(self, run: MaskedPass, inputs: Inputs, name: str, forms: list[Form]) -> Form | None:
        """Returns how the model reads that input, or None if it is no mask or its name already says so."""
        is_known = name in KNOWN_MASKS and inputs.tensors[name].ndim == KNOWN_MASKS[name][1]
        if is_known and hasattr(type(self.modules.model), "main_input_name"):  # Hugging Face keeps to its convention
            return None
        leaks = {form: leak(run, inputs, name, form) for form in forms}
        best = min(leaks, key=leaks.__getitem__)
        if is_known:
            return best if leaks[best] < FAR_LESS * min(leaks[forms[0]], 1) else None
        if leaks[best] < IGNORED:
            return best
        if "mask" in name and not inputs.main.is_floating_point():
            caution(
                f"the model does not ignore the positions that its input {name!r} marks, so states are pooled over "
                "all positions: if it is a padding mask, call it attention_mask, with 1 at real positions",
                PaddingWarning,
            )
        return None

    def _has_mask(self, tensors: dict[str, Tensor]) -> bool:
        return any(name in KNOWN_MASKS or self._forms.get(name) for name in tensors)

    def masks_for(self, inputs: Inputs) -> Masks:
        main, tensors = inputs.main, inputs.tensors
        tried = [read_mask(form, tensor, main) for name, tensor in tensors.items() if (form := self._forms.get(name))]
        if self._padding_ids and not self._has_mask(tensors):
            tried.append(torch.stack([main != token for token in self._padding_ids]).all(0))
        return Masks(self.modules, inputs, tried)

    def pool(self, masks: Masks, pooling: Pooling, module: nn.Module | None, output: Tensor) -> Tensor:
        """Pools the output of `module`, or of the model if that is None. A causal one gives its last real token."""
        real = masks.at(module, pooling.positions(output))
        owner = self.modules.model if module is None else module
        is_causal = len(pooling.spatial_axes) == 1 and owner in self.modules.causal
        if real is None and not is_causal:
            return pooling(output)
        self.changes_pooling = True
        return pooling.of_real(output, real, last=is_causal)


def may_be_padded(inputs: Inputs) -> bool:
    """Tells whether to look for masks. Images that come alone have none, and so cost nothing more."""
    return inputs.main.ndim < 4 or len(inputs.tensors) > 1
