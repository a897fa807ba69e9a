"""Identifies a model by its weights."""

import hashlib

import torch
from torch import Tensor, nn

from trajkern.models.hooks import unwrap


def fingerprint(model: nn.Module) -> str:
    """Hashes the names, shapes and values in a model's state dict, whatever their device or memory format.

    Args:
        model: Any module. A compiled or data-parallel one has the fingerprint of the module inside it.

    Returns:
        The SHA-256 digest, in hexadecimal.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.

    Examples:
        >>> model = nn.Linear(4, 2)
        >>> fingerprint(model) == fingerprint(model.double())
        True
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(unwrap(model).state_dict().items()):
        if isinstance(tensor, Tensor):
            # Widening is exact, so `model.double()` keeps its fingerprint; `model.half()` rounds, and does not.
            values = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(values.contiguous().numpy().tobytes())
    return digest.hexdigest()
