"""Stands where the recorder of a model would, for inputs that are activations already."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.data.vectors import widened
from trajkern.models.inputs import Inputs
from trajkern.models.readings import Reading
from trajkern.models.recorder import Recorder

VECTORS = "vectors"
LOGITS = "input_logits"
"""An exported graph has an output named "logits" too."""
STATE = "state_"


def inputs_of(acts: Activations) -> Inputs:
    """Returns the call that a `VectorRecorder` turns back into the features, logits and states of `acts`."""
    fields = {LOGITS: acts.logits} | {f"{STATE}{block}": state for block, state in enumerate(acts.states or ())}
    others = {name: tensor for name, tensor in fields.items() if tensor is not None}
    return Inputs((), others) if acts.features is None else Inputs((acts.features,), others, (VECTORS,))


class VectorRecorder(Recorder):
    """This recorder runs nothing. Its model is an empty module, which only keeps the device."""

    _has_model = False

    def __init__(self, layers: Sequence[str] | None, readings: Iterable[Reading]) -> None:
        if layers:
            raise ValueError("there are no layers without a model: pass the model, or Activations that have states")
        if reading := next(iter(readings), None):
            raise ValueError(
                f"this detector reads {reading.key} from the running model: pass the model, or use another detector"
            )
        model = nn.Identity()
        model.register_buffer("place", torch.empty(0), persistent=False)
        super().__init__(model, [])

    def __call__(
        self, inputs: Any = None, head: Any = None, *args: Any, perturb: bool = True, **kwargs: Any
    ) -> Activations:
        device = self.scoring_device
        tensors = {
            name: widened(tensor.to(device, non_blocking=device.type == "cuda"))
            for name, tensor in inputs.tensors.items()
        }
        return Activations(tensors.pop(VECTORS, None), tensors.pop(LOGITS, None), list(tensors.values()))

    def for_scoring(self, inputs: Inputs, head: tuple[Tensor, Tensor] | None) -> Activations:
        return self(inputs)

    @property
    def head(self) -> tuple[Tensor, Tensor] | None:
        return None

    @property
    def final_norm(self) -> nn.LayerNorm | None:
        return None
