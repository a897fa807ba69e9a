"""Says what to do instead, when something else is given in place of a model or its inputs."""

import os
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

FROM_FOLDER = "trajkern.data.open_images(folder).batches(preprocess) makes batches of a folder's images"


def advice_on_model(given: Any) -> str:
    """Returns the end of the error for something that is not a module, or "" if its meaning is unclear."""
    if isinstance(given, str | os.PathLike):
        return f": trajkern.models.load_model({str(given)!r}).model loads one by its name or path"
    if isinstance(given, type):
        return f": pass an instance of {given.__name__}, with its weights loaded"
    if isinstance(given, Mapping):
        return ": build the model, and give these weights to its load_state_dict"
    return ": pass its .model" if isinstance(getattr(given, "model", None), nn.Module) else ""


def advice_on_inputs(given: Any) -> str:
    """Returns how to make a batch of something that holds no tensor."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, Image):
        return "apply the model's preprocessing to each, as in torch.stack([preprocess(image) for image in images])"
    if isinstance(first, DataLoader | Dataset):
        return "give one batch at a time, as in [scorer(batch) for batch in loader], where loader is a DataLoader"
    if isinstance(first, os.PathLike):
        return FROM_FOLDER
    tokenize = "a tokenizer or processor gives them with return_tensors='pt'"
    return f"for text, {tokenize}; for files, {FROM_FOLDER}" if isinstance(first, str) else tokenize
