"""Picks the tensor to record from whatever a module returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

# Hugging Face's names, from the most processed output to the least.
_OUTPUT_KEYS = ("logits", "image_embeds", "pooler_output", "last_hidden_state")

Path = tuple[Any, ...]
"""These are the keys and indices that lead to a tensor inside what a model returns."""


@dataclass(frozen=True)
class OutputReader:
    """Picks a model's output from what it returns, and puts back the axes that a final `squeeze` took."""

    path: Path | None = None
    rank: int = 0  # for a batch of several inputs
    lacks_channels: bool = False  # there is only one, and it has no axis

    def __call__(self, returned: Any) -> Tensor:
        tensor = returned if isinstance(returned, Tensor) else dict(tensors_by_path(returned)).get(self.path or ())
        if tensor is None and (tensor := model_output(returned)) is None:
            raise RuntimeError("the model no longer returns a tensor: it changed after its first pass")
        tensor = with_batch_axis(tensor, self.rank)
        return tensor.unsqueeze(1) if self.lacks_channels else tensor

    def logits(self, returned: Any, *, copy: bool = True) -> Tensor:
        """Returns the output as an (N, classes) float32 tensor."""
        logits = self(returned).flatten(1)
        return logits.to(torch.float32, copy=copy or not logits.is_contiguous())


def with_batch_axis(tensor: Tensor, rank: int) -> Tensor:
    """Returns the tensor with `rank` axes, where `squeeze` has removed that of a batch of one."""
    return tensor if tensor.ndim >= rank else tensor[None]


def tensors_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yields the tensors inside nested tuples, lists and mappings, each with its path."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, tuple | list | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_by_path(item, (*path, key))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors inside nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):  # torch 2.6 cannot compile a union of types
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def block_output(output: Any, index: int = 0) -> Tensor | None:
    """Returns a block's hidden state, which is usually its first tensor. Attention weights and the like come later."""
    return output if isinstance(output, Tensor) else next(islice(tensors_in(output), index, None), None)


def model_output(output: Any) -> Tensor | None:
    """Returns a whole model's logits, or else its pooled output, or else its last feature map."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in _OUTPUT_KEYS if output.get(key) is not None), output)
    tensors = list(tensors_in(output))
    return next((tensor for tensor in tensors if tensor.ndim == 2), tensors[-1] if tensors else None)


def is_detections(output: Any) -> bool:
    """Tells whether the output is a list with a dict of boxes for each image, as torchvision's detectors return."""
    return isinstance(output, list) and any(isinstance(item, Mapping) and "boxes" in item for item in output)


def declares_no_logits(output: Any) -> bool:
    """Tells whether the model names its result an embedding, as CLIP does although its last layer is linear."""
    return isinstance(output, Mapping) and output.get("logits") is None and any(key in output for key in _OUTPUT_KEYS)
