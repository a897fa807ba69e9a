"""Whether this install's CUDA kernels can run on a GPU, and if not, why not and what to do about it."""

import re
from importlib.util import find_spec
from typing import NamedTuple

import torch

MIN_CAPABILITY = (7, 5)
# The oldest driver for the machine code of each major toolkit.
_DRIVERS = {11: 450, 12: 525, 13: 580}
_REINSTALL = "reinstall trajkern from source (pip install --force-reinstall --no-deps --no-cache-dir .)"


class Obstacle(NamedTuple):
    """Why a kernel does not run, and what the user can do about it."""

    reason: str
    cure: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.cure}"


def has_kernels() -> bool:
    return find_spec("trajkern.ops._cuda") is not None


def describe_build() -> str:
    if not has_kernels():
        return "this install has no CUDA kernels (they are built where nvcc 11.8 or newer is found)"
    from trajkern.ops import _cuda

    return f"kernels built for {_cuda.ARCHITECTURES} with CUDA {_dotted(_cuda.TOOLKIT_VERSION)}"


def obstacle_on(device: torch.device) -> Obstacle | None:
    """Returns what keeps every kernel from running on `device`. What no reinstall would cure comes first."""
    if torch.version.hip:
        return Obstacle("this torch is built for ROCm", "The kernels run only on NVIDIA GPUs")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_CAPABILITY:
        return Obstacle(
            f"this GPU has compute capability {major}.{minor}",
            "The kernels need {}.{} or newer, such as a T4".format(*MIN_CAPABILITY),
        )
    if not has_kernels():
        return Obstacle(
            "this install has no CUDA kernels, as it was built without nvcc",
            f"Put nvcc 11.8 or newer on PATH, and {_REINSTALL}",
        )
    return old_driver() or _missing_architecture(major, minor)


def old_driver() -> Obstacle | None:
    """Returns the mismatch if there is a driver, and it is too old for the toolkit that built the kernels."""
    if not has_kernels():
        return None
    from trajkern.ops import _cuda

    toolkit, driver = _cuda.TOOLKIT_VERSION, _cuda.driver_version()
    if not 0 < driver // 1000 < toolkit // 1000:
        return None
    needed = f"{_DRIVERS[toolkit // 1000]} or newer" if toolkit // 1000 in _DRIVERS else f"for CUDA {toolkit // 1000}"
    return Obstacle(
        f"the kernels were built with CUDA {_dotted(toolkit)}, but the driver supports only CUDA {_dotted(driver)}",
        f"Install NVIDIA driver {needed}, or put the nvcc of CUDA {driver // 1000} on PATH and {_REINSTALL}",
    )


def _missing_architecture(major: int, minor: int) -> Obstacle | None:
    from trajkern.ops import _cuda

    entries = [re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", name) for name in _cuda.ARCHITECTURES.split(",")]
    has_ptx = False
    for entry in entries:
        if entry is None:  # such as "native", which is left to the self-check
            return None
        built, variant, form = (int(entry[1]), int(entry[2])), entry[3], entry[4]
        if built > (major, minor) or (variant == "a" and built != (major, minor)):
            continue
        if built[0] == major and form != "-virtual":
            return None
        has_ptx |= form != "-real" and (built[0] == major or not variant)
    rebuild = f"TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REINSTALL}"
    built_for = f"the kernels were built for {_cuda.ARCHITECTURES}"
    if not has_ptx:
        return Obstacle(f"{built_for}, but this GPU has compute capability {major}.{minor}", f"Set {rebuild}")
    if _cuda.driver_version() < _cuda.TOOLKIT_VERSION:
        return Obstacle(
            f"{built_for}, so on compute capability {major}.{minor} the driver must compile their PTX, which is of "
            f"CUDA {_dotted(_cuda.TOOLKIT_VERSION)}, but it supports only CUDA {_dotted(_cuda.driver_version())}",
            f"Update the NVIDIA driver, or set {rebuild}",
        )
    return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
