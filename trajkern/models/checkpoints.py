"""Chooses among the state dicts of a file, and loads one into a model."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from trajkern.core.cautions import caution
from trajkern.core.errors import CheckpointWarning
from trajkern.models.checkpoint_files import Weights, read_weights

_OUTER_PREFIXES = ("model.", "net.", "network.")  # what Lightning modules and the like call the model inside them
_UNUSUAL_CLASS_COUNT = 1009  # a prime, so no other layer's width

Result = TypeVar("Result")


class MisfitError(ValueError):
    """A state dict does not belong to the architecture."""


class NormalisationWarning(CheckpointWarning):
    """The normalisation was guessed. A caller with a preprocessing of its own ignores this."""


def load_checkpoint(path: Path, build: Callable[..., nn.Module], ema: bool | None = None) -> nn.Module:
    """Returns `build(num_classes=...)` holding the weights in `path`, with as many classes as they have."""

    def load(weights: Weights) -> nn.Module:
        model = build()
        weights = weights_for(model, weights)
        return fill(with_classes_of(weights, model, build), weights)

    return load_chosen(path, ema, load)[0]


def load_weights(path: Path, model: nn.Module, ema: bool | None = None) -> nn.Module:
    """Loads the weights in `path` into `model`, and returns it."""
    return load_chosen(path, ema, lambda weights: fill(model, weights_for(model, weights)))[0]


def load_chosen(path: Path, ema: bool | None, load: Callable[[Weights], Result]) -> tuple[Result, bool]:
    """Calls `load` on the file's moving average (EMA) or raw weights. Returns the result, and whether it was the EMA.

    Without a choice it takes the EMA, as timm does, and says so.
    """
    found = read_weights(path)
    first, last = found[0], found[-1]
    chosen = next((each for each in found if ema in (None, each.is_ema)), None)
    if chosen is None:
        raise ValueError(f"{path} has no {'moving average of the' if ema else 'raw'} weights: leave out the ema option")
    if ema is not None or first is last:
        return load(chosen), chosen.is_ema
    try:
        result = load(first)
    except MisfitError:
        result = load(last)
        warn(f"{first.key!r} in {path} does not fit the architecture, so the raw weights in {last.key!r} were taken")
        return result, False
    warn(
        f"{path} has a moving average of the weights in {first.key!r} and the raw weights in {last.key!r}. The average "
        "was taken, as timm takes it. To choose, pass --ema or --no-ema; in Python or a study, set ema"
    )
    return result, True


def warn(message: str, category: type[Warning] = CheckpointWarning) -> None:
    caution(message, category)


def how_to_pass(name: str, value: str) -> str:
    return f"pass --model-argument {name}={value}; in Python or a study, set {name} in arguments"


def weights_for(model: nn.Module, weights: Weights) -> Weights:
    """Returns the weights without the prefix of a module that held the model in training."""
    if weights.tensors.keys() & model.state_dict().keys():
        return weights
    # What lies outside the prefix, such as a loss's weights or an attacker's copy, is not the model's.
    outer = next((prefix for prefix in _OUTER_PREFIXES if any(name.startswith(prefix) for name in weights.tensors)), "")
    return weights.inside(outer)


def with_classes_of(weights: Weights, model: nn.Module, build: Callable[..., nn.Module]) -> nn.Module:
    """Returns `model`, or else `build(num_classes=...)` with as many classes as the weights have."""
    if not differing(model, weights):
        return model
    # The head is whatever changes with the number of classes; by default, a backbone such as DINOv2 has none.
    resized = build(num_classes=_UNUSUAL_CLASS_COUNT).state_dict()
    head = [name for name, tensor in resized.items() if tensor.shape[:1] == (_UNUSUAL_CLASS_COUNT,)]
    # An auxiliary head comes before the main one, and fine-tuning often leaves it at its old size.
    sizes = [size for name in head if name in weights.tensors for size in weights.tensors[name].shape[:1]]
    return build(num_classes=sizes[-1] if sizes else 0)


def fill(model: nn.Module, weights: Weights) -> nn.Module:
    """Loads the weights by the model's own `load_state_dict`, which may know older layouts, and returns the model."""
    try:
        missing, extra = model.load_state_dict(weights.state_dict(), strict=False)
    except RuntimeError as error:
        raise _misfit(weights, differing(model, weights) or [str(error)]) from error
    if unmatched := _without_counters({*missing, *extra}):
        raise _misfit(weights, unmatched)
    return model


def differing(model: nn.Module, weights: Weights) -> list[str]:
    """Returns the names of the tensors that are missing, extra or of another shape."""
    expected, found = (
        {(name, tensor.shape) for name, tensor in state.items() if isinstance(tensor, Tensor)}
        for state in (model.state_dict(), weights.tensors)
    )
    return _without_counters({name for name, _ in expected ^ found})


def _without_counters(names: set[str]) -> list[str]:
    # Old checkpoints lack this counter, which only training reads.
    return sorted(name for name in names if not name.endswith("num_batches_tracked"))


def _misfit(weights: Weights, names: list[str]) -> MisfitError:
    return MisfitError(
        f"the weights in {weights.path} do not fit the architecture: {len(names)} tensors are missing, "
        f"extra or of another shape, starting with {names[0]!r}"
    )
