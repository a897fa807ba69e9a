"""Run a model over batches, in the forms that data loaders give them."""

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
    """Return (inputs, labels or None) from an (inputs, labels) pair, a bare tensor or array, or a dict."""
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
    """Yield the labelled `Activations` of each batch, on the model's device.

    `progress` shows a bar when standard error is a terminal; a string is also its title. `annotate` sees each batch
    beside its activations, and returns what to yield.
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
    """Run `model` once over `batches`, in eval mode, and return all their activations on the CPU.

    `readings` is a detector's, for `gram`, `ats`, `odin` and `adascale`. `head`, a (W, b), replaces the model's own.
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
