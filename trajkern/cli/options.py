"""Options that several commands share."""

import argparse

import torch


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """For a command that runs a model."""
    parser.add_argument("--device", type=_device, default="auto", help="such as cpu or cuda:1 (default: a GPU, if any)")
    parser.add_argument("--batch-size", type=_positive, default=32, metavar="N", help="(default: %(default)s)")


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r}: {str(error).splitlines()[0]}") from error


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
