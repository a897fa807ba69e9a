"""Chooses the code that runs an op, from the device and `TRAJKERN_BACKEND`."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import reference

VARIABLE = "TRAJKERN_BACKEND"


def pack(name: str, state: dict[str, Tensor], device: torch.device) -> Callable[..., Any]:
    return getattr(reference, name)(**state)


def describe_backends() -> dict[str, str]:
    return {"CPU back end": "reference (torch twins)"}
