"""Describes the software and hardware that a result was made with."""

import platform
from importlib.metadata import distributions
from itertools import islice

import torch

from trajkern import ops
from trajkern.core.version import __version__

_PACKAGES = ("torch", "torchvision", "timm", "transformers", "datasets", "numpy", "pillow", "scipy", "pandas")


def versions() -> dict[str, str]:
    """Returns the versions of trajkern, Python, and the installed packages that can affect a result."""
    installed = {name: package.version for name in _PACKAGES for package in islice(distributions(name=name), 1)}
    own = {"trajkern": __version__, "python": platform.python_version()}
    return own | installed


def environment(device: torch.device, batch_size: int) -> dict[str, object]:
    """Returns the versions, with the settings of a run that can change a result's last digits."""
    run = {"device": device.type, "batch_size": batch_size, "threads": torch.get_num_threads()}
    return {**run, "kernels": ops.backend.cpu_target() or "reference", **versions()}
