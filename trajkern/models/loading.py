"""Turns a name or a path into a model and the preprocessing that it was trained with."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from trajkern.core.errors import hint
from trajkern.core.optional import import_optional
from trajkern.core.paths import path_hint
from trajkern.core.progress import on_terminal, transformers_bars_on_terminal
from trajkern.data.preprocessing import Preprocess, ProcessorCall, in_grey
from trajkern.models.checkpoint_files import Weights
from trajkern.models.checkpoints import MisfitError, load_chosen
from trajkern.models.from_timm import TIMM_PREPROCESSING, data_config, from_jax, from_timm, preprocess_for
from trajkern.models.from_torchvision import TORCHVISION_PREPROCESSING, from_torchvision

Built = tuple[nn.Module, Preprocess, dict[str, Any]]

PREPROCESSING_ARGUMENTS = {"img_size", *TIMM_PREPROCESSING, *TORCHVISION_PREPROCESSING}
"""These of `load_model`'s arguments set the preprocessing."""

_TORCHVISION = "torchvision/"
_TRANSFORMERS = "transformers torchvision"  # its image processors need torchvision
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# A builder's arguments may come from a scorer's file, so they must not reach other files or the network.
_LOADING_ARGUMENT = re.compile(r"pretrained.*|weights.*|checkpoint_path|cache_dir|model_name|name")


@dataclass(frozen=True)
class _Architecture:
    published: Callable[[], tuple[nn.Module, Preprocess]]
    from_weights: Callable[[Weights, dict[str, Any]], Built]
    timm_name: str | None = None


@dataclass(frozen=True)
class LoadedModel:
    """Holds what `load_model` returns.

    Attributes:
        model: The model, on the CPU in float32 and in eval mode.
        preprocess: The function that turns an RGB image into the (C, H, W) tensor that the model expects.
        source: A name or an absolute path. With `architecture`, it loads the same model from any working directory.
        architecture: The name of the architecture, if the source is a file of weights that needed one.
        ema: Whether the moving average of the weights was taken, if the source is such a file.
        arguments: The arguments that were given or guessed. With them and `ema`, the same network is built again.
    """

    model: nn.Module
    preprocess: Preprocess
    source: str
    architecture: str | None
    ema: bool | None = None
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)


def load_model(
    source: str,
    architecture: str | None = None,
    *,
    ema: bool | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> LoadedModel:
    """Loads a pretrained model and its preprocessing. Published weights are downloaded on first use.

    Where a file of weights does not settle which network is meant, a `CheckpointWarning` names the choice.

    Args:
        source: A timm name (`resnet18.a1_in1k`), a Hugging Face repository (`facebook/dinov2-small`, `timm/...`),
            `torchvision/NAME[.WEIGHTS]`, a folder saved by timm or transformers, or a file of weights.
        architecture: The timm or torchvision name of the model that a file of weights belongs to.
        ema: Whether to take a checkpoint's moving average of the weights. By default it is taken if there is one.
        arguments: What a file of weights cannot tell. These are arguments of the architecture's builder, such as
            `transform_input` or `global_pool`, or of its preprocessing, such as `mean` and `std`.

    Returns:
        The model, on the CPU in float32 and in eval mode, with its preprocessing.

    Raises:
        ValueError: The name is unknown, the model takes text, or the weights are damaged or do not fit.
        TypeError: The architecture does not take one of the arguments.
        OSError: The path does not exist, or Hugging Face did not provide the repository.
        ModuleNotFoundError: The package that defines the model is not installed.

    Examples:
        >>> import timm, torch
        >>> torch.save(timm.create_model("test_resnet", num_classes=5).state_dict(), "weights.pt")
        >>> load_model("weights.pt", architecture="test_resnet").model.num_classes
        5
    """
    path = Path(source).expanduser()
    is_local = path.is_file() or (path / "config.json").is_file()
    if architecture is not None and not path.is_file():
        raise FileNotFoundError(
            f"an architecture goes with a file of weights, but there is no file {source}{path_hint(path)}"
        )
    if architecture is not None:
        return _load_file(path, architecture, ema, dict(arguments or {}))
    if ema is not None or arguments:
        raise ValueError(
            "ema and the model's arguments (--ema and --model-argument on the command line) go only with a file of "
            "weights and its architecture"
        )

    if is_local:
        model, preprocess = _load_local(path)
    elif source.startswith((".", "~")) or path.is_absolute() or path.suffix in _WEIGHT_SUFFIXES:
        raise FileNotFoundError(
            f"{source} is neither a file of weights nor a folder with a config.json{path_hint(path)}"
        )
    elif "/" in source and not source.startswith(_TORCHVISION):
        model, preprocess = _load_from_hub(source.removeprefix("hf-hub:"))
    else:
        model, preprocess = _load_published(source)
    return LoadedModel(model.float().eval(), preprocess, str(path.absolute()) if is_local else source, architecture)


def is_published(source: str) -> bool:
    """Tells whether `source` names weights that timm or torchvision would download. A misspelt name raises."""
    path, name = Path(source), source.removeprefix("timm/").removeprefix(_TORCHVISION)
    if "/" in name or name.startswith((".", "~")) or path.exists() or path.suffix in _WEIGHT_SUFFIXES:
        return False
    _named(source)
    return True


def _load_published(name: str) -> tuple[nn.Module, Preprocess]:
    architecture = _named(name)
    try:
        return architecture.published()
    except FileNotFoundError as error:  # Hugging Face's own subclass, which names no model
        error.args = (f"the weights of {name} must be downloaded on first use, and that failed. {error}",)
        raise


def _load_file(path: Path, name: str, ema: bool | None, arguments: dict[str, Any]) -> LoadedModel:
    if refused := [key for key in arguments if _LOADING_ARGUMENT.fullmatch(key)]:
        raise ValueError(f"{refused[0]} cannot be among the model's arguments: the weights come from {path} alone")
    architecture = _named(name)
    try:
        if architecture.timm_name and path.suffix.lower() == ".npz":
            built = from_jax(architecture.timm_name, path, arguments)
        else:
            built, ema = load_chosen(path, ema, lambda weights: architecture.from_weights(weights, arguments))
    except MisfitError as error:
        advice = "If the model was built with arguments of its own, give them with --model-argument"
        if architecture.timm_name in _torchvision_names():
            advice += f". {name} is timm's; torchvision's is {_TORCHVISION}{architecture.timm_name}"
        raise ValueError(f"{error}. {advice}") from error
    model, preprocess, arguments = built
    return LoadedModel(model.float().eval(), preprocess, str(path.absolute()), name, ema, arguments)


def _named(name: str) -> _Architecture:
    """Returns the loaders of a timm or torchvision name, without loading any weights yet."""
    if name.startswith(_TORCHVISION):
        return _in_torchvision(name.removeprefix(_TORCHVISION))
    timm = import_optional("timm")
    name = name.removeprefix("timm/")
    architecture, _, tag = name.partition(".")
    if timm.is_model(architecture):
        releases = timm.models.get_arch_pretrained_cfgs(architecture)
        if tag and name not in releases:
            raise ValueError(f"timm's {architecture} has no weights {tag!r}; it has {', '.join(releases)}")
        return _Architecture(partial(_load_timm, name), partial(from_timm, name), name)
    if architecture in _torchvision_names():
        return _in_torchvision(name)
    raise _unknown_model(name, timm.list_pretrained() + timm.list_models() + _torchvision_names())


def _load_local(path: Path) -> tuple[nn.Module, Preprocess]:
    folder = path if path.is_dir() else path.parent
    config = folder / "config.json"
    if path.is_file() and not (path.name == "model.safetensors" and config.is_file()):
        raise ValueError(f"{path} holds only weights: say which model they belong to, as in --architecture resnet18")
    return _load_timm(f"local-dir:{folder}") if _is_timm_config(config) else _load_transformers(str(folder))


def _load_from_hub(repository: str) -> tuple[nn.Module, Preprocess]:
    hub = import_optional("huggingface_hub", "timm" if repository.startswith("timm/") else _TRANSFORMERS)
    try:
        config = Path(hub.hf_hub_download(repository, "config.json"))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise OSError(f"{repository} is no local model, and Hugging Face did not provide it: {reason}") from error
    return _load_timm(f"hf-hub:{repository}") if _is_timm_config(config) else _load_transformers(repository)


def _is_timm_config(path: Path) -> bool:
    try:
        return "architecture" in json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _load_timm(name: str) -> tuple[nn.Module, Preprocess]:
    model = import_optional("timm").create_model(name, pretrained=True)
    return model, preprocess_for(data_config(model, {}))


def _torchvision_names() -> list[str]:
    models = import_optional("torchvision").models
    return models.list_models(models)  # classifiers only


def _in_torchvision(name: str) -> _Architecture:
    models = import_optional("torchvision").models
    architecture, _, tag = name.partition(".")
    if architecture not in _torchvision_names():
        raise _unknown_model(architecture, _torchvision_names())
    releases = models.get_model_weights(architecture).__members__
    release = releases.get(tag.upper() or "DEFAULT")
    if release is None:
        raise ValueError(f"torchvision's {architecture} has no weights {tag!r}; it has {', '.join(releases)}")
    return _Architecture(
        lambda: (models.get_model(architecture, weights=release, progress=on_terminal()), release.transforms()),
        partial(from_torchvision, architecture, release, bool(tag)),
    )


def _load_transformers(source: str) -> tuple[nn.Module, Preprocess]:
    transformers = import_optional("transformers", _TRANSFORMERS)
    import_optional("torchvision")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    saved_as = (config.architectures or [""])[0]
    if saved_as.endswith("VisionModelWithProjection"):  # AutoModel would drop the projection
        kind = getattr(transformers, saved_as)
    elif "ImageClassification" in saved_as:
        kind = transformers.AutoModelForImageClassification
    else:
        kind = transformers.AutoModel
    with transformers_bars_on_terminal(transformers.logging):
        model, report = kind.from_pretrained(source, trust_remote_code=False, output_loading_info=True)

    # transformers fills missing weights at random, so the features would differ on every load.
    missing = sorted(report["missing_keys"])
    if missing and not all(name.startswith("pooler.") for name in missing):
        raise ValueError(f"{source} lacks {len(missing)} of the model's tensors, starting with {missing[0]!r}")
    if missing:
        model.pooler = None
    if hasattr(model, "text_model"):
        model = getattr(model, "vision_model", model)
    if model.main_input_name == "input_ids":
        raise ValueError(f"{source} is a {type(model).__name__}, which takes text and not images")
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    preprocess = ProcessorCall(processor)
    return model, in_grey(preprocess) if getattr(model.config, "num_channels", 3) == 1 else preprocess


def _unknown_model(name: str, known: list[str]) -> ValueError:
    if Path(name).is_dir():
        return ValueError(f"unknown model {name!r}; it is a folder with no config.json, so name its file of weights")
    forms = "a timm name such as resnet18.a1_in1k, a Hugging Face OWNER/NAME, torchvision/NAME or a path"
    advice = hint(name, known, otherwise=f"give {forms}")
    return ValueError(f"unknown model {name!r}; {advice}")
