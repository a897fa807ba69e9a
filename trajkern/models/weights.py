"""Identify a model by its weights."""

import hashlib

import torch
from torch import Tensor, nn

from trajkern.models.hooks import unwrap


def fingerprint(model: nn.Module) -> str:
    """SHA-256 of the names, shapes and values in the state dict, whatever their device or memory format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(unwrap(model).state_dict().items()):
        if isinstance(tensor, Tensor):
            # Widening is exact, so `model.double()` keeps its fingerprint; `model.half()` rounds, and does not.
            values = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(values.contiguous().numpy().tobytes())
    return digest.hexdigest()
