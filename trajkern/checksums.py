"""What a saved file records about itself, so that damage shows. They are no signature: anyone can write new ones."""

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 26


def of_tensor(tensor: Tensor) -> dict[str, Any]:
    """Its form, and the CRC-32 of each chunk of its bytes. It must be dense, and on the CPU."""
    chunks = [chunk.numpy() for chunk in tensor.detach().flatten().view(torch.uint8).split(_CHUNK_BYTES)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return form_of(tensor) | {"crc32": list((pool.map if len(chunks) > 1 else map)(zlib.crc32, chunks))}


def form_of(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def of_header(header: Mapping[str, str], content: str) -> str:
    """Of trajkern's own keys, so that another tool may add some."""
    values = [header[key] for key in ("format", "format_version", content, "metadata", "tensors")]
    return str(zlib.crc32(json.dumps(values).encode()))
