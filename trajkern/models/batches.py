"""Runs a model over batches, in the forms in which data loaders give them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from trajkern.core.activations import Activations, Labels, as_head, as_labels
from trajkern.core.progress import progress_bar
from trajkern.core.tensors import as_tensor
from trajkern.models.head import head_logits
from trajkern.models.readings import Reading
from trajkern.models.recorder import Recorder

# Hugging Face's keys, OpenOOD's, and the usual hand-written ones.
_INPUT_KEYS = ("pixel_values", "data", "image", "images", "inputs")
_LABEL_KEYS = ("labels", "label")
_BATCHES_JOINED = 16


def split_batch(batch: Any) -> tuple[Tensor, Labels | None]:
    """Separates a batch into its inputs and its labels.

    Args:
        batch: An (inputs, labels, ...) tuple, a bare tensor or array, or a dict. A dict has its images under
            `pixel_values`, `data`, `image`, `images` or `inputs`, and any labels under `labels` or `label`.

    Returns:
        The inputs as a tensor, and the labels or None.

    Raises:
        TypeError: The inputs are not a tensor or an array of real numbers.
        ValueError: A dict has no images, the batch is a single sample, or there is not one label for each input.
    """
    inputs, labels = batch, None
    if isinstance(batch, Mapping):
        inputs = next((batch[key] for key in _INPUT_KEYS if key in batch), None)
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        if inputs is None:
            raise ValueError(f"a dict batch needs its images under one of {_INPUT_KEYS}, but has {tuple(batch)}")
    elif isinstance(batch, tuple | list) and batch:
        inputs, labels = (*batch, None)[:2]
        if isinstance(inputs, Mapping):  # (what a Hugging Face processor returned, labels)
            inputs = split_batch(inputs)[0]
    if not isinstance(inputs, Tensor | np.ndarray):
        raise TypeError(
            f"a batch must be (inputs, labels), a tensor, an array or a dict, with the images already "
            f"preprocessed and stacked; got {type(inputs).__name__} as the inputs"
        )
    inputs = as_tensor(inputs, "inputs")
    if labels is None:
        return inputs, None
    if np.isscalar(labels) or getattr(labels, "ndim", None) == 0:
        raise ValueError("got a single sample where a batch was expected: wrap the data set in a DataLoader")
    labels = as_labels(labels)
    if inputs.shape[:1] != labels.shape:
        raise ValueError(f"a batch has inputs of shape {tuple(inputs.shape)} but {len(labels)} labels")
    return inputs, labels


def stream(
    recorder: Callable[[Tensor], Activations],
    batches: Iterable[Any],
    progress: bool | str = True,
    annotate: Callable[[Any, Activations], Activations] | None = None,
) -> Iterator[Activations]:
    """Runs a model over batches, with one batch in memory at a time.

    Args:
        recorder: A `Recorder`, or any function from a batch of inputs to its `Activations`.
        batches: An iterable of batches, such as a `DataLoader`, in any form that `split_batch` takes.
        progress: Whether to show a progress bar on a terminal. A string is also the bar's title.
        annotate: A function that gets each batch and its activations, and returns what to yield.

    Yields:
        The `Activations` of each batch with its labels, on the model's device.

    Raises:
        TypeError: `batches` is one batch and not an iterable of them, or a batch has an unknown form.
        ValueError: A batch's inputs do not suit the model, or do not match its labels.

    Example:
        >>> import torch
        >>> recorder = Recorder(nn.Linear(4, 2), layers=[])
        >>> [len(acts) for acts in stream(recorder, torch.rand(5, 4).split(3))]
        [3, 2]
    """
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        raise TypeError("expected an iterable of batches, such as a DataLoader; for one batch, pass [batch]")
    title = progress if isinstance(progress, str) else "Running the model"
    for batch in progress_bar(title, "batch", bool(progress), batches):
        inputs, labels = split_batch(batch)
        acts = recorder(inputs).replace(labels=labels)
        yield acts if annotate is None else annotate(batch, acts)


def extract(
    model: nn.Module,
    batches: Iterable[Any],
    layers: Sequence[str] | None = None,
    progress: bool | str = True,
    *,
    readings: Iterable[Reading] = (),
    head: tuple[Any, Any] | None = None,
) -> Activations:
    """Runs a model once over all the batches, in eval mode, and collects their activations.

    Args:
        model: Any module that takes one batch of images. It is left as it was found.
        batches: An iterable of batches, such as a `DataLoader`. Each is an (inputs, labels) pair, a bare tensor or
            array, or a dict, with its images already preprocessed.
        layers: Names from `model.named_modules()` to record in place of the native blocks.
        progress: Whether to show a progress bar on a terminal. A string is also the bar's title.
        readings: A detector's `readings`, which `gram`, `ats`, `odin` and `adascale` need.
        head: A pair (W, b) that gives the logits, in place of the model's own head.

    Returns:
        The features, logits, states, labels and readings of all the rows, on the CPU.

    Raises:
        TypeError: The model cannot be recorded, or `batches` is not an iterable of batches.
        ValueError: There are no batches, no blocks are found, a layer is unknown, or the head has a wrong shape.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 2))
        >>> extract(model, [(torch.rand(2, 3, 5, 5), [0, 1]), (torch.rand(1, 3, 5, 5), [1])])
        Activations(features=(3, 8), logits=(3, 2), states[0]=(3, 4), states[1]=(3, 8), labels=(3,))
    """
    recorder, pair = Recorder(model, layers, readings), None if head is None else as_head(head)

    def record(inputs: Tensor) -> Activations:
        acts = recorder(inputs, pair).to("cpu")
        return acts if pair is None else acts.replace(logits=head_logits(acts.features, pair))

    parts = (part.to("cpu") for part in stream(record, batches, progress))
    # Small tensors that live on between a model's large ones fragment the heap, by megabytes an image.
    joined = [Activations.concatenate(run) for run in iter(lambda: list(islice(parts, _BATCHES_JOINED)), [])]
    if not joined:
        raise ValueError("there are no batches to extract from: the iterable is empty, or was already used up")
    return Activations.concatenate(joined)
