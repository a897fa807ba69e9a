"""Chooses the code that runs an op, from the device and `TRAJKERN_BACKEND`."""

import os
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trajkern.ops import reference

VARIABLE = "TRAJKERN_BACKEND"
FAMILIES = ("reference", "portable", "avx2", "avx512", "neon", "cuda")
OPS = ("knn", "mahalanobis", "surprise")

Kernel = Callable[..., Any]


def pack(name: str, state: dict[str, Tensor], device: torch.device, **cpu_options: Any) -> Kernel:
    """Build op `name` for `device`, where `state` already is."""
    kernel = None
    if _forced() != "reference" and not _needs_float64(state):
        if device.type == "cuda":
            kernel = _pack_for_cuda(name, state, device)
        elif device.type == "cpu":
            kernel = _pack_for_cpu(name, state, cpu_options)
    kernel = kernel or getattr(reference, name)(**state)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # later calls may come on any stream
    return kernel


def describe_backends() -> dict[str, str]:
    """Which back end runs on each device, and why."""
    lines = {"CPU back end": _describe_cpu()}
    if _forced() == "reference":
        return lines | {"CUDA back end": f"torch twins, because {VARIABLE}=reference"}
    if not torch.cuda.is_available():
        return lines | {"CUDA back end": f"none, because torch sees no GPU; {_describe_cuda_build()}"}
    for index in range(torch.cuda.device_count()):
        label = f"CUDA back end {index} ({torch.cuda.get_device_name(index)})"
        lines[label] = _describe_gpu(torch.device("cuda", index))
    return lines


def cpu_targets() -> list[str]:
    """The instruction sets that the kernels can use here, fastest first. `TRAJKERN_BACKEND` may name any of them."""
    if find_spec("trajkern.ops._cpu") is None:
        return []
    from trajkern.ops import _cpu

    return _cpu.targets()


def cpu_target() -> str | None:
    """The instruction set to use, or None for the twins."""
    return next(iter(_targets_named(_forced())), None)


def _forced() -> str | None:
    name = os.environ.get(VARIABLE) or None
    if name == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"{VARIABLE}=cuda, but torch sees no GPU")
    if name not in (None, "reference", "cuda") and not _targets_named(name):
        cause = "this processor or this build lacks it" if name in FAMILIES else "there is no such back end here"
        raise RuntimeError(f"{VARIABLE}={name}, but {cause}; choose from {', '.join(['reference', *cpu_targets()])}")
    return name


def _targets_named(name: str | None) -> list[str]:
    """The target of that name, or else its family's."""
    targets = cpu_targets()
    if name in (None, "cuda"):
        return targets
    return [name] if name in targets else [target for target in targets if target.startswith(f"{name}-")]


def _needs_float64(state: dict[str, Tensor]) -> bool:
    """Whether a covariance was too ill-conditioned for the kernels' float32 whitening."""
    return any(key.endswith("factor") and tensor.dtype is torch.float64 for key, tensor in state.items())


def _pack_for_cpu(name: str, state: dict[str, Tensor], options: dict[str, Any]) -> Kernel | None:
    if not (target := cpu_target()):
        warnings.warn(f"trajkern runs on its slow {_describe_cpu()}", RuntimeWarning, stacklevel=2)
        return None
    from trajkern.ops import cpu

    return getattr(cpu, name)(target, **state, **options)


def _describe_cpu() -> str:
    forced = _forced()
    if forced == "reference":
        return f"torch twins, because {VARIABLE}=reference"
    if not (targets := _targets_named(forced)):
        return "torch twins, because this copy of the source has not been built: run `pip install -e .` in it"
    if forced in (None, "cuda"):
        return f"{targets[0]}, the fastest that this processor runs, of {', '.join(targets)}"
    return f"{targets[0]}, because {VARIABLE}={forced}"


def _has_cuda_kernels() -> bool:
    return find_spec("trajkern.ops._cuda") is not None


def _describe_cuda_build() -> str:
    if not _has_cuda_kernels():
        return "this install has no CUDA kernels (they are built where nvcc 11.8 or newer is found)"
    from trajkern.ops import _cuda

    return f"kernels built for {_cuda.ARCHITECTURES}"


def _cuda_obstacle(device: torch.device) -> str | None:
    if not _has_cuda_kernels():
        return _describe_cuda_build()
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    return None


def _pack_for_cuda(name: str, state: dict[str, Tensor], device: torch.device) -> Kernel | None:
    if obstacle := _cuda_obstacle(device):
        if _forced() == "cuda":
            raise RuntimeError(f"{VARIABLE}=cuda, but {obstacle}")
        return None
    from trajkern.ops import _cuda, cuda, self_check

    if failure := self_check.failure(name, device):
        problem = f"the CUDA {name} kernel failed its self-check on {device}: {failure}"
        if _forced() == "cuda":
            raise RuntimeError(f"{VARIABLE}=cuda, but {problem}")
        warnings.warn(f"{problem}. The slower torch twin takes over.", RuntimeWarning, stacklevel=2)
        return None
    if name == "knn" and state["rows"].shape[1] > _cuda.MAX_KNN_WIDTH:
        if _forced() == "cuda":
            raise RuntimeError(
                f"{VARIABLE}=cuda, but the kNN kernel takes rows of at most {_cuda.MAX_KNN_WIDTH} values"
            )
        return None
    return getattr(cuda, name)(**state)


def _describe_gpu(device: torch.device) -> str:
    if obstacle := _cuda_obstacle(device):
        return f"torch twins, because {obstacle}"
    from trajkern.ops import self_check

    failures = [f"{name} ({failure})" for name in OPS if (failure := self_check.failure(name, device))]
    if failures:
        return f"the self-check failed, so torch twins run for {', '.join(failures)}; {_describe_cuda_build()}"
    return f"cuda, and every op passed its self-check; {_describe_cuda_build()}"


if cpu_targets():  # now, since a child forked before the first op would borrow threads that stayed in its parent
    import_module("trajkern.ops.cpu")
