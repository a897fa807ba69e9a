"""Picks the tensor to record from whatever a module returns."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

# Hugging Face's names, from the most processed output to the least.
_OUTPUT_KEYS = ("logits", "image_embeds", "pooler_output", "last_hidden_state")


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors inside nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def block_output(output: Any) -> Tensor | None:
    """Returns a block's hidden state, which is its first tensor. Attention weights and the like come later."""
    return output if isinstance(output, Tensor) else next(tensors_in(output), None)


def model_output(output: Any) -> Tensor | None:
    """Returns a whole model's logits, or else its pooled output, or else its last feature map."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in _OUTPUT_KEYS if output.get(key) is not None), output)
    tensors = list(tensors_in(output))
    return next((tensor for tensor in tensors if tensor.ndim == 2), tensors[-1] if tensors else None)


def declares_no_logits(output: Any) -> bool:
    """Tells whether the model names its result an embedding, as CLIP does although its last layer is linear."""
    return isinstance(output, Mapping) and output.get("logits") is None and any(key in output for key in _OUTPUT_KEYS)
