"""A tiny comparison of an op's CUDA kernels with its twin, before they are trusted on a device.

The emulated tests share our reading of the hardware manual; this does not.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import _cuda, cuda, reference

# Wide enough that every tile's ring of copies wraps.
_WIDTH = 700

Case = tuple[dict[str, Tensor], list[tuple[Any, ...]]]


def _case(name: str, draw: Callable[..., Tensor]) -> Case:
    """Returns an op's state, and calls that between them reach each of its kernels."""
    if name == "knn":
        width = _WIDTH // 2 + 2  # a multiple of four, like most features, which the kernels read four at a time
        return {"rows": draw(cuda.FIRST_SEGMENT + 300, width)}, [
            (draw(count, width), 5, count == 1) for count in (1, 3, 18)
        ]
    if name == "mahalanobis":
        state = {"means": draw(70, _WIDTH), "factor": draw(40, _WIDTH).triu() / _WIDTH**0.5}
        state |= {"background_mean": draw(_WIDTH), "background_factor": draw(33, _WIDTH).triu()}
        # The small-batch kernel has another way for a sample that is close to its mean.
        return state, [(torch.cat([draw(17, _WIDTH), state["means"][:1] + 1e-3 * draw(_WIDTH)]), True)]
    shapes = {"routes": (3, 3, _WIDTH), "depth": (2, _WIDTH), "w1": (24, _WIDTH), "b1": (24,), "w2": (_WIDTH, 24)}
    state = {key: draw(*shape) for key, shape in shapes.items()} | {
        "b2": draw(_WIDTH),
        "variance": draw(2, _WIDTH).exp(),
    }
    batches = (9, cuda.MAX_FUSED_ROWS // 2 + 1)
    return state, [(draw(batch, 3, _WIDTH), torch.arange(batch, device="cpu") % 3) for batch in batches]


def _compare(name: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    state, calls = _case(
        name, lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    )
    twin = getattr(reference, name)(**state)
    kernel = getattr(cuda, name)(**{key: tensor.to(device) for key, tensor in state.items()})

    def check(arguments: tuple[Any, ...], tiles: Iterable[int]) -> None:
        on_device = [value.to(device) if isinstance(value, Tensor) else value for value in arguments]
        right = twin(*arguments)
        for kernel.tile in tiles:
            results = kernel(*on_device), right
            for actual, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
                if actual is not None and not torch.allclose(actual.cpu(), expected, rtol=2e-5, atol=0):
                    raise RuntimeError("its results differ from the torch twin's")

    for arguments in calls:
        check(arguments, [_cuda.CHOOSE_TILE])
    check(calls[-1] if name == "knn" else calls[0], kernel.tiles)
    if name == "knn":
        kernel.plan = lambda queries, k: (queries, cuda.FIRST_SEGMENT // 2)  # too little room, for the full scan
        check(calls[1], [_cuda.CHOOSE_TILE])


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
