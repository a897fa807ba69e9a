"""Declares the options that several commands share."""

import argparse
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trajkern.models import LoadedModel, load_model
from trajkern.models.precision import PRECISIONS


def add_labelled_data_argument(parser: argparse.ArgumentParser) -> None:
    description = "a folder with a subfolder per class, a list or an .npz"
    parser.add_argument("data", type=Path, metavar="DATA", help=description)


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds the options of a command that is told which model to load."""
    parser.add_argument(
        "--model",
        required=required,
        metavar="NAME_OR_FILE",
        help="a timm name (resnet18.a1_in1k), a Hugging Face repository (facebook/dinov2-small), torchvision/NAME, "
        "a saved model's folder, or a file of weights",
    )
    _add_architecture(parser)
    parser.add_argument("--layers", nargs="+", metavar="NAME", help="modules to record in place of the native blocks")
    parser.add_argument(
        "--image-scale",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the levels that are black and white in 10- to 16-bit or float images (default: chosen from DATA)",
    )


def add_saved_model_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of a command that takes its model's name from a scorer file."""
    parser.add_argument("--model", metavar="NAME_OR_FILE", help="where the model is now (default: what FILE names)")
    _add_architecture(parser)
    parser.add_argument("--verify", action="store_true", help="also check a bank of 1 GiB or more for damage")


def _add_architecture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--architecture", metavar="NAME", help="the timm or torchvision name for a file of weights")
    parser.add_argument(
        "--ema",
        action=argparse.BooleanOptionalAction,
        help="take a checkpoint's moving average of the weights (default: if it has one)",
    )
    parser.add_argument(
        "--model-argument",
        type=setting,
        action="append",
        default=[],
        dest="model_arguments",
        metavar="NAME=VALUE",
        help="what a file of weights cannot tell, such as transform_input=true or mean=[0.5]; can be repeated",
    )


def model_of(options: argparse.Namespace) -> LoadedModel:
    """Loads the model that the options of `add_model_options` name."""
    return load_model(options.model, options.architecture, **model_choices(options))


def model_choices(options: argparse.Namespace) -> dict[str, Any]:
    """Returns `ema` and `arguments`. A program that makes its own namespace may leave them out."""
    return {"ema": getattr(options, "ema", None), "arguments": dict(getattr(options, "model_arguments", ()))}


def add_confidence_option(parser: argparse.ArgumentParser, default: str) -> None:
    description = f"the probability, such as 0.9, that the rate holds for this very fit (default: {default})"
    parser.add_argument("--confidence", type=_probability, metavar="P", help=description)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="auto", help="such as cpu or cuda:1 (default: a GPU, if any)")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of a command that runs a model on many images."""
    add_device_option(parser)
    parser.add_argument("--batch-size", type=positive, default=32, metavar="N", help="(default: %(default)s)")


def add_scorer_run_options(parser: argparse.ArgumentParser, *, fits: bool = False) -> None:
    """Adds the same for a command that makes or uses a scorer's file."""
    add_device_option(parser)
    parser.add_argument("--batch-size", type=positive, metavar="N", help="(default: 8 to 32 on a CPU, else 32)")
    use = "which the file keeps (default: float32)" if fits else "which must be the fit's (default: what FILE says)"
    parser.add_argument("--precision", choices=PRECISIONS, help=f"what to run the model in, {use}")


def batch_size_of(options: argparse.Namespace) -> int:
    """Returns `--batch-size` or its default. On a CPU, the activations of a small batch stay in the caches."""
    return options.batch_size or (min(32, max(8, torch.get_num_threads())) if options.device.type == "cpu" else 32)


def precision_of(options: argparse.Namespace) -> str | None:
    """Returns `--precision` for a `Scorer`. Models are loaded in float32, so a file need not name that."""
    precision = getattr(options, "precision", None)
    return None if precision == "float32" else precision


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        advice = "Leave out --device, or name one that is here, such as cpu, cuda:0 or mps"
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r}: {reason}. {advice}") from error


def fraction(text: str) -> float:
    """Reads a rate. The scorer checks its range."""
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a fraction between 0 and 1, such as 0.05, not {text!r}") from None


def _probability(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a fraction between 0 and 1, such as 0.9, not {text!r}")


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    value = value.lower() if value in ("True", "False") else value
    try:
        return name, value if re.fullmatch("(?!true$|false$|null$)[a-z_][a-z_0-9]*", value) else json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=VALUE with a word or a JSON value, such as k=20"
        ) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
