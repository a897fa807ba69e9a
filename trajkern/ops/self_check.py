"""A tiny comparison of an op's CUDA kernels with its twin, before they are trusted on a device.

The emulated tests share our reading of the hardware manual; this does not.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import _cuda, cuda, reference

Case = tuple[dict[str, Tensor], list[tuple[Any, ...]]]


def _case(name: str, draw: Callable[..., Tensor]) -> Case:
    """An op's state, and calls that between them reach each of its kernels."""
    if name == "knn":
        return {"rows": draw(300, 70)}, [(draw(count, 70), 5, False) for count in (1, 3, 18)]
    if name == "mahalanobis":
        state = {"means": draw(70, 40), "factor": draw(40, 40).triu()}
        return state | {"background_mean": draw(40), "background_factor": draw(33, 40).triu()}, [(draw(18, 40), True)]
    shapes = {"routes": (3, 3, 40), "depth": (2, 40), "w1": (24, 40), "b1": (24,), "w2": (40, 24), "b2": (40,)}
    state = {key: draw(*shape) for key, shape in shapes.items()} | {"variance": draw(2, 40).exp()}
    batches = (9, cuda.MAX_FUSED_ROWS // 2 + 1)
    return state, [(draw(batch, 3, 40), torch.arange(batch, device="cpu") % 3) for batch in batches]


def _compare(name: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    state, calls = _case(
        name, lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    )
    twin = getattr(reference, name)(**state)
    kernel = getattr(cuda, name)(**{key: tensor.to(device) for key, tensor in state.items()})
    for arguments in calls:
        on_device = [value.to(device) if isinstance(value, Tensor) else value for value in arguments]
        for kernel.tile in range(1 if name == "knn" else _cuda.TILE_COUNT):
            results = kernel(*on_device), twin(*arguments)
            for actual, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
                if not torch.allclose(actual.cpu(), expected, rtol=2e-5, atol=0):
                    raise RuntimeError("its results differ from the torch twin's")


@cache
def failure(name: str, device: torch.device) -> str | None:
    """Why the op's kernels cannot be used on `device`, or None if they can."""
    try:
        _compare(name, device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, so it is not remembered
    except RuntimeError as error:
        return str(error)
    return None
