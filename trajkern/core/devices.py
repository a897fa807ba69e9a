"""Keeps all but the model's own pass on the CPU, for a device that has no float64, such as an Apple GPU."""

from functools import cache

import torch
from torch import Tensor

CPU = torch.device("cpu")


def scoring_device(device: torch.device | str | int) -> torch.device:
    """Returns where data from `device` is fitted and scored: there if it has float64, and else on the CPU."""
    device = device if isinstance(device, torch.device) else torch.device(device)
    return device if device.type in ("cpu", "cuda", "meta") or _has_float64(device) else CPU


def on_scoring_device(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy on the CPU if its device has no float64."""
    return tensor if tensor.is_cpu or tensor.is_cuda else tensor.to(scoring_device(tensor.device))


@cache
def _has_float64(device: torch.device) -> bool:
    one = torch.ones(1, dtype=torch.float32, device=device)  # a device that is missing fails here
    try:
        one.double().sqrt()
    except (TypeError, RuntimeError):
        return False
    return True
