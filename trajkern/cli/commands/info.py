"""Say which back end runs and why, and what is installed."""

import argparse
import platform
from importlib import metadata

import torch

from trajkern import ops
from trajkern.cli.console import Status
from trajkern.core.version import __version__
from trajkern.detectors import list_detectors

_OPTIONAL_PACKAGES = ("timm", "torchvision", "transformers", "scikit-learn", "pyarrow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this command has no options."""


def run(options: argparse.Namespace) -> Status:
    lines = {
        "trajkern": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "Threads": str(torch.get_num_threads()),
        **ops.describe_backends(),
        **{package: _installed_version(package) for package in _OPTIONAL_PACKAGES},
        "Detectors": " ".join(list_detectors(heat_maps=True, conditional=True)),
    }
    width = max(map(len, lines))
    for name, text in lines.items():
        print(f"{name:<{width}}  {text}")
    return Status.OK


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed (pip install {package})"
