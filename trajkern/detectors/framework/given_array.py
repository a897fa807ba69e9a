"""Lets a setting be an array, such as one weight or one text embedding for each class."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trajkern.data.vector_files import map_array


class GivenArray(str):
    """This setting holds float32 `values`. As a string it is their digest, which keys, labels and tables can hold."""

    values: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "GivenArray":
        given = cls(f"array({'x'.join(map(str, values.shape))}, {digest_of(values)})")
        given.values = values
        return given


def digest_of(values: Tensor) -> str:
    return hashlib.sha256(values.cpu().contiguous().numpy().tobytes()).hexdigest()[:16]


def given_array(name: str, value: Any, axes: tuple[str, ...]) -> GivenArray | None:
    """Copies and checks the setting `name`, which is None, an array with these `axes`, or the path of an .npy file."""
    if value is None:
        return None
    if isinstance(value, GivenArray):
        if value.values.ndim == len(axes):  # it was checked when it was made
            return value
        value = value.values
    elif isinstance(value, str | os.PathLike):
        value = map_array(Path(value))
    wanted = f"{name} must be finite numbers of shape ({', '.join(axes)})"
    try:
        array = np.array(value.detach().cpu().float().numpy() if isinstance(value, Tensor) else value, np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted}: {error}") from error
    if array.ndim != len(axes) or not array.size:
        raise ValueError(f"{wanted}, not {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{wanted}, but has a NaN or an infinity")
    return GivenArray.of(torch.from_numpy(array))
