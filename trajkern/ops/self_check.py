"""A tiny comparison of an op's CUDA kernels with its twin, before they are trusted on a device.

The emulated tests share our reading of the hardware manual; this does not.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trajkern.ops.implementations import implementation

# Wide enough that every tile's ring of copies wraps.
WIDTH = 700


class SelfCheck:
    """What the `self_check` function of an op's `cuda` module works with. Its calls must reach every kernel."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device, self._generator = name, device, torch.Generator().manual_seed(0)

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def pack(self, **state: Any) -> Any:
        """Packs the twin and the CUDA kernel that `compare` runs, and returns the kernel."""
        self._twin = implementation(self._name, "twin").pack(**state)
        self._kernel = implementation(self._name, "cuda").pack(**{key: x.to(self._device) for key, x in state.items()})
        return self._kernel

    def compare(self, *arguments: Any, every_tile: bool = False) -> None:
        """Raises a RuntimeError unless the kernel gives the twin's results for these arguments."""
        on_device = tree_map_only(Tensor, lambda value: value.to(self._device), arguments)
        kernel, right = self._kernel, self._twin(*arguments)
        for tile in [*kernel.tiles, kernel.tile] if every_tile else [None]:
            if every_tile:
                kernel.tile = tile
            results = kernel(*on_device), right
            for actual, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
                if actual is not None and not torch.allclose(actual.cpu(), expected, rtol=2e-5, atol=0):
                    raise RuntimeError("its results differ from the torch twin's")


def _compare(name: str, device: torch.device) -> None:
    implementation(name, "cuda").self_check(SelfCheck(name, device))


@cache
def failure(name: str, device: torch.device) -> str | None:
    """Returns why the op's kernels cannot be used on `device`, or None if they can.

    It raises if the check has left the device unusable, as an illegal address does, since no fallback could run there.
    """
    _wait_for(device)  # so that a fault in the caller's earlier work is not blamed on the kernels
    try:
        _compare(name, device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, so it is not remembered
    except RuntimeError as error:
        try:
            _wait_for(device)
        except RuntimeError:
            raise RuntimeError(
                f"the CUDA {name} kernel faulted in its self-check, and this process can no longer use {device}. "
                f"Restart with TRAJKERN_BACKEND=fallback, and please report the fault: {error}"
            ) from error
        return str(error)
    return None


def _wait_for(device: torch.device) -> None:
    """After a sticky fault this raises every time, whereas other CUDA errors are reported once."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
