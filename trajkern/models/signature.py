"""Matches a caller's arguments, or the keys of a dict batch, to the parameters of a model's `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptModule

from trajkern.core.cautions import caution
from trajkern.core.errors import PaddingWarning
from trajkern.core.tensors import as_tensor
from trajkern.models.advice import advice_on_inputs
from trajkern.models.inputs import Inputs

# Hugging Face's key, OpenOOD's, and the usual hand-written ones. They fill the first parameter, whatever its name.
IMAGE_KEYS = ("pixel_values", "data", "image", "images", "inputs")
LABEL_KEYS = ("labels", "label")
_TARGET_KEYS = (*LABEL_KEYS, "label_ids", "target", "targets")
_MAIN_KEYS = ("input_ids", "input_values", "input_features", "inputs_embeds", *IMAGE_KEYS)
_MASK_ENDINGS = ("attention_mask", "padding_mask", "pixel_mask", "attn_mask")
_WHOLE_DICT_NAMES = ("batch", "features", "encoding", "inputs")


class Signature:
    """Knows what a model's `forward` takes."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.names = [each.name for each in named]
        self._model_name = type(model).__name__
        self._positional = tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY)
        self._takes_positional = any(each.kind < each.KEYWORD_ONLY for each in parameters)
        self._required = [each.name for each in named if each.default is each.empty]
        self._keys = list(dict.fromkeys(_accepted_keys(model)))
        self._passes_on = _passes_keywords_on(model)
        annotation = str(named[0].annotation).lower() if named else ""
        self._may_take_dict = len(self._required) == 1 and (
            self.names[0] in _WHOLE_DICT_NAMES or any(word in annotation for word in ("dict", "mapping", "batch"))
        )

    def bind(self, *args: Any, **kwargs: Any) -> Inputs:
        """Returns the call with arrays as tensors. A dict that is the first argument stands for its entries."""
        if args and isinstance(args[0], Inputs):
            return args[0]
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):  # the usual call costs little
            return Inputs(args, {}, self._positional)
        if len(args) == 1 and isinstance(args[0], Mapping):
            args, kwargs = self._from_dict({**args[0], **kwargs}, explicit=kwargs)
        kwargs = {key: value for key, value in kwargs.items() if key not in LABEL_KEYS or key in self._required}
        if not args and self._positional and self._positional[0] in kwargs:
            args = (kwargs.pop(self._positional[0]),)
        if len(args) > 1:
            args = (*map(_lengths_as_tensor, self._positional, args), *args[len(self._positional) :])
        kwargs = {key: _lengths_as_tensor(key, value) for key, value in kwargs.items()}
        inputs = Inputs(tuple(map(_as_argument, args)), self._in_order(kwargs), self._positional)
        if not (args and isinstance(args[0], Tensor)) and not inputs.tensors:
            given = ", ".join(type(value).__name__ for value in (*args, *kwargs.values())) or "nothing"
            raise TypeError(
                f"the inputs must be tensors or arrays, already preprocessed and stacked, but got {given}; "
                + advice_on_inputs(next(iter((*args, *kwargs.values())), None))
            )
        return inputs

    def _in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Puts the main input first, and the others as `forward` lists them, whichever order the caller chose."""
        if not kwargs:
            return kwargs
        main = [key for key in _MAIN_KEYS if key in kwargs]
        order = dict.fromkeys([*main, *(key for key in self._keys if key in kwargs), *kwargs])
        return {key: _as_argument(kwargs[key]) for key in order}

    def _from_dict(self, batch: dict[str, Any], explicit: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        batch = {key: value for key, value in batch.items() if key not in _TARGET_KEYS or key in self._required}
        first = self._positional[0] if self._positional else None
        image_key = next((key for key in IMAGE_KEYS if key in batch), None)
        if image_key and not self._fills_first(image_key, batch):
            image_key = None
        kwargs = {key: value for key, value in batch.items() if key in self._keys or key in explicit}
        args: tuple[Any, ...] = ()
        if image_key:
            args = (batch[image_key],)
            kwargs = {key: value for key, value in kwargs.items() if key not in (image_key, first)}
        elif self._may_take_dict and first not in batch:
            return ({key: _as_argument(value) for key, value in batch.items() if key not in explicit},), explicit
        elif self._passes_on and not kwargs:
            kwargs = {key: value for key, value in batch.items() if isinstance(value, Tensor | np.ndarray)}
        missing = [name for name in self._required[len(args) :] if name not in kwargs]
        if missing or not (args or kwargs):
            raise ValueError(
                f"{self._model_name}.forward takes {', '.join(missing or self.names)}, but the batch has the keys "
                f"{tuple(batch)}: name the keys as forward does, or put images under one of {IMAGE_KEYS}"
            )
        self._warn_of_dropped_masks([key for key in batch if key not in kwargs], kwargs)
        return args, kwargs

    def _fills_first(self, image_key: str, batch: dict[str, Any]) -> bool:
        """Tells whether the images go to the first parameter, whatever its name, and not by their key."""
        first = self._positional[0] if self._positional else None
        if image_key in self.names:
            return first in self._required and first not in batch
        if first in batch:
            is_text_or_sound = first in _MAIN_KEYS and first not in IMAGE_KEYS
            return isinstance(batch[image_key], Tensor | np.ndarray) and not is_text_or_sound
        return self._takes_positional

    def _warn_of_dropped_masks(self, dropped: list[str], kwargs: dict[str, Any]) -> None:
        # A bare "mask" is often a segmentation target, and a mask beside unused token ids is another model's.
        wants_mask = any("mask" in name and name not in kwargs for name in self.names)
        is_text = "input_ids" in kwargs
        for key in map(str, dropped):
            is_mask = is_mask_key(key) or (key == "mask" and is_text and wants_mask)
            if is_mask and not (key == "attention_mask" and "input_ids" in dropped):
                caution(
                    f"the batch has {key!r}, but {self._model_name}.forward takes only {', '.join(self.names)}, so the "
                    "mask is left out and padding may change the scores: name the key as forward does, or remove it",
                    PaddingWarning,
                )


def is_mask_key(key: Any) -> bool:
    return str(key).endswith(_MASK_ENDINGS)


def parameter_names(module: nn.Module) -> list[str]:
    """Returns the names in the signature of the module's `forward`, without `*args` and `**kwargs`."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _passes_keywords_on(module: nn.Module) -> bool:
    """Tells whether `forward` has `**kwargs`. Hugging Face's models have them for options, and name their inputs."""
    parameters = inspect.signature(module.forward).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters) and "main_input_name" not in dir(type(module))


def _accepted_keys(module: nn.Module) -> list[str]:
    """Returns what `forward` names and, for a wrapper with `**kwargs`, what the modules inside it name."""
    names = parameter_names(module)
    if _passes_keywords_on(module):
        for child in module.children():
            if not isinstance(child, ScriptModule):
                names += _accepted_keys(child)
    return names


def _as_argument(value: Any) -> Any:
    return as_tensor(value, "inputs") if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value


def _lengths_as_tensor(name: Any, value: Any) -> Any:
    """Converts a list of lengths, so that it is cut along with the rows."""
    is_lengths = type(value) is list and "len" in str(name) and all(isinstance(each, int) for each in value)
    return as_tensor(value, name) if is_lengths and value else value
