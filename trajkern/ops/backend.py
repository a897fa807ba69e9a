"""Chooses the code that runs an op, from the device and `TRAJKERN_BACKEND`."""

import os
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import cuda_support, self_check
from trajkern.ops.cuda_support import Obstacle
from trajkern.ops.implementations import has_implementation, implementation

VARIABLE = "TRAJKERN_BACKEND"
FAMILIES = ("reference", "fallback", "portable", "avx2", "avx512", "neon", "cuda")
OPS: list[str] = []
"""The name of each op, which its class adds."""

Kernel = Callable[..., Any]

_IN_TORCH = {"reference": "torch twins", "fallback": "torch fallback"}
_REPORT = "Please report this, with the output of `trajkern info`"
_ILL_CONDITIONED = Obstacle(
    "a covariance is too ill-conditioned for the Mahalanobis kernel's float32, and is whitened in float64",
    "Standardise the features, or add a small multiple of the identity to the covariance",
)
_warned: set[str] = set()


def pack(name: str, state: dict[str, Tensor], device: torch.device, **cpu_options: Any) -> Kernel:
    """Returns the function that computes op `name` on `device`, where `state` already is."""
    check_not_capturing(device)
    forced = _forced()
    kernel = None if forced in _IN_TORCH else _pack_native(name, state, device, cpu_options)
    in_torch = "fallback" if forced != "reference" and has_implementation(name, "fallback") else "twin"
    kernel = kernel or implementation(name, in_torch).pack(**state)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # later calls may come on any stream
    return kernel


def check_not_capturing(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("call an op once on this device before capturing it in a CUDA graph")


def describe_backends() -> dict[str, str]:
    """Returns a line of text for each device, which says what back end runs there, and why.

    Raises:
        RuntimeError: If `TRAJKERN_BACKEND` names a back end that cannot run here.
    """
    lines = {"CPU back end": _describe_cpu()}
    if _forced() in _IN_TORCH:
        return lines | {"CUDA back end": _describe_cpu()}
    if not torch.cuda.is_available():
        return lines | {"CUDA back end": _describe_no_gpu()}
    for index in range(torch.cuda.device_count()):
        label = f"CUDA back end {index} ({torch.cuda.get_device_name(index)})"
        lines[label] = _describe_gpu(torch.device("cuda", index))
    return lines


def cpu_targets() -> list[str]:
    """Returns the instruction sets that the kernels can use here, fastest first. `TRAJKERN_BACKEND` may name any."""
    if find_spec("trajkern.ops._cpu") is None:
        return []
    from trajkern.ops import _cpu

    return _cpu.targets()


def cpu_target() -> str | None:
    """Returns the instruction set to use, or None for plain torch."""
    return next(iter(_targets_named(_forced())), None)


def _forced() -> str | None:
    name = os.environ.get(VARIABLE) or None
    if name == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"{VARIABLE}=cuda, but torch sees no GPU")
    if name not in (None, "cuda", *_IN_TORCH) and not _targets_named(name):
        cause = "this processor or this build lacks it" if name in FAMILIES else "there is no such back end here"
        raise RuntimeError(f"{VARIABLE}={name}, but {cause}; choose from {', '.join([*_IN_TORCH, *cpu_targets()])}")
    return name


def _targets_named(name: str | None) -> list[str]:
    """Returns the target of that name, or else its family's."""
    targets = cpu_targets()
    if name in (None, "cuda"):
        return targets
    return [name] if name in targets else [target for target in targets if target.startswith(f"{name}-")]


def _needs_float64(state: dict[str, Tensor]) -> bool:
    """Returns whether a covariance was too ill-conditioned for the kernels' float32 whitening."""
    return any(key.endswith("factor") and tensor.dtype is torch.float64 for key, tensor in state.items())


def _pack_native(name: str, state: dict[str, Tensor], device: torch.device, options: dict[str, Any]) -> Kernel | None:
    if device.type not in ("cpu", "cuda") or not has_implementation(name, device.type):
        return None
    if _needs_float64(state):
        if device.type == "cuda":
            _warn_once(_ILL_CONDITIONED, device)
        return None
    if device.type == "cuda":
        return _pack_for_cuda(name, state, device)
    return _pack_for_cpu(name, state, options)


def _pack_for_cpu(name: str, state: dict[str, Tensor], options: dict[str, Any]) -> Kernel | None:
    if not (target := cpu_target()):
        warnings.warn(f"trajkern runs on its slow {_describe_cpu()}", RuntimeWarning, stacklevel=2)
        return None
    return implementation(name, "cpu").pack(target, **state, **options)


def _describe_cpu() -> str:
    forced = _forced()
    if forced in _IN_TORCH:
        return f"{_IN_TORCH[forced]}, because {VARIABLE}={forced}"
    if not (targets := _targets_named(forced)):
        return "torch fallback, because this copy of the source has not been built: run `pip install -e .` in it"
    if forced in (None, "cuda"):
        return f"{targets[0]}, the fastest that this processor runs, of {', '.join(targets)}"
    return f"{targets[0]}, because {VARIABLE}={forced}"


def _pack_for_cuda(name: str, state: dict[str, Tensor], device: torch.device) -> Kernel | None:
    obstacle = cuda_support.obstacle_on(device) or _width_obstacle(name, state) or _failed_check(name, device)
    if obstacle is None:
        return implementation(name, "cuda").pack(**state)
    if _forced() == "cuda":
        raise RuntimeError(f"{VARIABLE}=cuda, but {obstacle}")
    _warn_once(obstacle, device)
    return None


def _width_obstacle(name: str, state: dict[str, Tensor]) -> Obstacle | None:
    from trajkern.ops import _cuda

    if name != "knn" or state["rows"].shape[1] <= _cuda.MAX_KNN_WIDTH:
        return None
    return Obstacle(
        f"the kNN kernel takes rows of at most {_cuda.MAX_KNN_WIDTH} values, and these have {state['rows'].shape[1]}",
        "Pool or project the features to fewer columns",
    )


def _failed_check(name: str, device: torch.device) -> Obstacle | None:
    if failure := self_check.failure(name, device):
        return Obstacle(f"the CUDA {name} kernel failed its self-check: {failure}", _REPORT)
    return None


def _warn_once(obstacle: Obstacle, device: torch.device) -> None:
    # Python's own record of warnings will not do, as any change to the filters clears it.
    message = f"trajkern uses its slower torch fallback on {device}, because {obstacle}."
    if message not in _warned:
        warnings.warn(f"{message} {VARIABLE}=fallback selects it without this warning.", RuntimeWarning, stacklevel=2)
        _warned.add(message)


def _describe_no_gpu() -> str:
    # An old driver also hides the GPU from a torch of the same CUDA version.
    return f"none, because torch sees no GPU; {cuda_support.old_driver() or cuda_support.describe_build()}"


def _describe_gpu(device: torch.device) -> str:
    if obstacle := cuda_support.obstacle_on(device):
        return f"torch fallback, because {obstacle}"
    build = cuda_support.describe_build()
    with_kernels = [name for name in OPS if has_implementation(name, "cuda")]
    if failures := [f"{name} ({failure})" for name in with_kernels if (failure := self_check.failure(name, device))]:
        return f"the self-check failed, so the torch fallback runs for {', '.join(failures)}; {build}"
    return f"cuda, and every op passed its self-check; {build}"


if cpu_targets():  # now, since a child forked before the first op would borrow threads that stayed in its parent
    import_module("trajkern.ops.cpu")
