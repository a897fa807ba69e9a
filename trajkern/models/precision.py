"""Names the precisions that a model can be run in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def checked_precision(precision: object) -> str | None:
    if precision is None or (isinstance(precision, str) and precision in PRECISIONS):
        return precision
    raise ValueError(f"precision must be None or one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")


def autocast(precision: str | None, device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context that runs a model in `precision`, whatever the caller's autocast. None changes nothing."""
    if precision is None:
        return nullcontext()
    if precision == "float32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, PRECISIONS[precision], cache_enabled=False)  # a CUDA graph allows no cache
