"""Runs a model over batches, in the forms in which data loaders give them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor, nn

from trajkern.core.activations import Activations, Labels, as_head, as_labels
from trajkern.core.progress import progress_bar
from trajkern.core.tensors import as_tensor
from trajkern.models.advice import FROM_FOLDER
from trajkern.models.head import head_logits
from trajkern.models.inputs import Inputs
from trajkern.models.readings import Reading
from trajkern.models.recorder import Recorder
from trajkern.models.signature import IMAGE_KEYS, LABEL_KEYS, is_mask_key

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
        inputs = next((batch[key] for key in IMAGE_KEYS if key in batch), None)
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        if inputs is None:
            raise ValueError(f"a dict batch needs its images under one of {IMAGE_KEYS}, but has {tuple(batch)}")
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
    return inputs, _checked_labels(labels, inputs)


def bind_batch(recorder: Recorder, batch: Any) -> tuple[Inputs, Labels | None]:
    """Returns the model's call for a batch, with the tensors as they were given, and the labels or None."""
    given, labels = _inputs_and_labels(batch)
    inputs = recorder.signature.bind(*given)
    # Targets for each pixel, token or object are no classes of whole inputs. In a pair, one might be a mask.
    shape = tuple(getattr(labels, "shape", ()))
    has_axes = sum(size > 1 for size in shape[1:])
    if isinstance(batch, Mapping):
        if has_axes > 1 or (has_axes and shape == inputs.main.shape and not inputs.main.is_floating_point()):
            labels = None
    elif has_axes > 1 and not any("mask" in name for name in recorder.signature.names[1:2]):
        labels = None
    elif has_axes:
        raise ValueError(
            f"labels must have shape (N,), one label per row, not {shape}: for one-hot labels, pass labels.argmax(1). "
            "If this is the model's second input, give the batch as a dict, or as ((first input, second input), labels)"
        )
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Mapping):
        labels = None
    return inputs, _checked_labels(labels, inputs.main)


def bind_call(recorder: Recorder, inputs: Any = None, /, *args: Any, **kwargs: Any) -> Inputs:
    """Returns the model's call for a scorer's arguments, which are the model's own or else one whole batch."""
    if inputs is None and not args:
        return recorder.signature.bind(**kwargs)
    if isinstance(inputs, tuple | list) and not args and not kwargs:
        return bind_batch(recorder, inputs)[0]
    return recorder.signature.bind(inputs, *args, **kwargs)


def _inputs_and_labels(batch: Any) -> tuple[tuple[Any, ...], Any]:
    inputs, labels = (*batch, None)[:2] if isinstance(batch, tuple | list) and batch else (batch, None)
    if isinstance(inputs, Mapping) and inputs is batch:
        labels = next((inputs[key] for key in LABEL_KEYS if key in inputs), None)
    if isinstance(inputs, tuple | list) and inputs and isinstance(inputs[0], Tensor | np.ndarray):
        return tuple(inputs), labels
    return (inputs,), labels


def _checked_labels(labels: Any, inputs: Tensor) -> Labels | None:
    if labels is None:
        return None
    if np.isscalar(labels) or getattr(labels, "ndim", None) == 0:
        raise ValueError("got a single sample where a batch was expected: wrap the data set in a DataLoader")
    labels = as_labels(labels)
    if inputs.shape[:1] != labels.shape:
        raise ValueError(f"a batch has inputs of shape {tuple(inputs.shape)} but {len(labels)} labels")
    return labels


def stream(
    recorder: Callable[[Any], Activations],
    batches: Iterable[Any],
    progress: bool | str = True,
    annotate: Callable[[Any, Activations], Activations] | None = None,
) -> Iterator[Activations]:
    """Runs a model over batches, with one batch in memory at a time.

    Args:
        recorder: A `Recorder`, or any function from a batch's inputs to their `Activations`. A function gets the
            tensor that `split_batch` finds, or the whole dict if that has no images or has a mask.
        batches: An iterable of batches, such as a `DataLoader`, in any form that `extract` takes.
        progress: Whether to show a progress bar on a terminal. A string is also the bar's title.
        annotate: A function that gets each batch and its activations, and returns what to yield.

    Yields:
        The `Activations` of each batch with its labels, on the model's device.

    Raises:
        TypeError: `batches` is one batch and not an iterable of them, or a batch has an unknown form.
        ValueError: A batch's inputs do not suit the model, or do not match its labels.

    Examples:
        >>> import torch
        >>> recorder = Recorder(nn.Linear(4, 2), layers=[])
        >>> [len(acts) for acts in stream(recorder, torch.rand(5, 4).split(3))]
        [3, 2]
    """
    function = recorder.func if isinstance(recorder, partial) else recorder
    split = partial(bind_batch, function) if isinstance(function, Recorder) else _split_for_function
    yield from record_batches(recorder, split, batches, progress, annotate)


def _split_for_function(batch: Any) -> tuple[Any, Labels | None]:
    (inputs, *_), labels = _inputs_and_labels(batch)
    if isinstance(inputs, Mapping) and (inputs.keys().isdisjoint(IMAGE_KEYS) or any(map(is_mask_key, inputs))):
        return inputs, labels
    return split_batch(batch)


def record_batches(
    record: Callable[[Any], Activations],
    split: Callable[[Any], tuple[Any, Labels | None]],
    batches: Iterable[Any],
    progress: bool | str,
    annotate: Callable[[Any, Activations], Activations] | None = None,
) -> Iterator[Activations]:
    """Does the work of `stream`, with `split` to separate each batch into what `record` takes and the labels."""
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        raise TypeError(
            "expected an iterable of batches, such as a DataLoader; for one batch, pass [batch] or [(inputs, labels)]"
        )
    if isinstance(batches, str | PathLike | None):
        raise TypeError(f"expected an iterable of batches, such as a DataLoader, not {batches!r}; {FROM_FOLDER}")
    title = progress if isinstance(progress, str) else "Running the model"
    for batch in progress_bar(title, "batch", bool(progress), batches):
        inputs, labels = split(batch)
        acts = record(inputs).replace(labels=labels)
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
        model: Any module that takes a batch. It is left as it was found.
        batches: An iterable of batches, such as a `DataLoader`. Each is an (inputs, labels) pair, a bare tensor or
            array, or a dict, whose keys go to the model if its `forward` names them. The inputs of a pair may also be
            a dict, or a tuple of the model's arguments.
        layers: Names from `model.named_modules()` to record in place of the native blocks.
        progress: Whether to show a progress bar on a terminal. A string is also the bar's title.
        readings: A detector's `readings`, which those that read the running model, such as `odin`, need.
        head: A pair (W, b) that gives the logits, in place of the model's own head.

    Returns:
        The features, logits, states, labels and readings of all the rows, on the CPU.

    Raises:
        TypeError: The model cannot be recorded, or `batches` is not an iterable of batches.
        ValueError: There are no batches, no blocks are found, a layer is unknown, or the head has a wrong shape.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(8, 2))
        >>> extract(model, [(torch.rand(2, 3, 5, 5), [0, 1]), (torch.rand(1, 3, 5, 5), [1])])
        Activations(features=(3, 8), logits=(3, 2), states[0]=(3, 4), states[1]=(3, 8), labels=(3,))
    """
    recorder, pair = Recorder(model, layers, readings), None if head is None else as_head(head)

    def record(inputs: Inputs) -> Activations:
        acts = recorder(inputs, pair).to("cpu")
        return acts if pair is None else acts.replace(logits=head_logits(acts.features, pair))

    parts = (part.to("cpu") for part in record_batches(record, partial(bind_batch, recorder), batches, progress))
    # Small tensors that live on between a model's large ones fragment the heap, by megabytes an image.
    joined = [Activations.concatenate(run) for run in iter(lambda: list(islice(parts, _BATCHES_JOINED)), [])]
    if not joined:
        raise ValueError("there are no batches to extract from: the iterable is empty, or was already used up")
    return Activations.concatenate(joined)
