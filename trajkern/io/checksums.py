"""Computes the checksums that show damage to a saved file. They are no signature: anyone can write new ones."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 26


def of_tensor(tensor: Tensor) -> dict[str, Any]:
    """Returns a dense CPU tensor's dtype and shape, and the CRC-32 of each chunk of its bytes."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))  # `flatten` would keep the stride of a single value
    chunks = flat.view(torch.uint8).split(_CHUNK_BYTES)
    return form_of(tensor) | {"crc32": [zlib.crc32(chunk.numpy()) for chunk in chunks]}


def form_of(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def of_header(header: Mapping[str, str], content: str) -> str:
    """Returns the checksum of trajkern's own keys in a header, so that another tool may add others."""
    values = [header[key] for key in ("format", "format_version", content, "metadata", "tensors")]
    return str(zlib.crc32(json.dumps(values).encode()))
