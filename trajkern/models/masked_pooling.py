"""Pools the outputs of a pass over their real positions, and leaves padding out."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trajkern.core.cautions import caution
from trajkern.core.errors import PaddingWarning
from trajkern.models.inputs import Inputs
from trajkern.models.masks import MaskedModules, Masks, unnamed_masks
from trajkern.models.padding import PaddingCheck, nonzero_is_real
from trajkern.models.pooling import Pooling


class Padding:
    """Holds what is known about a model's padding from one pass to the next."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = MaskedModules(model)
        # Rounding alone moves a 16-bit model's states by about 1% from one batch shape to another.
        self.check = PaddingCheck(0.05 if any(weight.itemsize < 4 for weight in model.parameters()) else 0.01)
        self.polarities: dict[str, bool | None] = {}
        self.changes_pooling = False

    def learn_masks(self, inputs: Inputs, features: Callable[[Inputs, Masks], Tensor]) -> None:
        """Finds out, once for each name, how to read the inputs that may be masks. `features` runs a pass."""
        for name in unnamed_masks(inputs):
            if name in self.polarities or inputs.tensors[name].shape[-1] < 2 or torch.compiler.is_compiling():
                continue

            def run(call: Inputs, nonzero: bool, name: str = name) -> Tensor:
                return features(call, Masks(self.modules, call, {name: nonzero}))

            self.polarities[name] = nonzero_is_real(run, inputs, name)
            if self.polarities[name] is None and "mask" in name and not inputs.main.is_floating_point():
                caution(
                    f"the model does not ignore the positions that its input {name!r} marks, so states are pooled over "
                    "all positions: if it is a padding mask, call it attention_mask, with 1 at real positions",
                    PaddingWarning,
                )

    def masks_for(self, inputs: Inputs) -> Masks:
        return Masks(self.modules, inputs, self.polarities)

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
