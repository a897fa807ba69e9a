"""Prepares the three sets that a search reads, from activations or from a model and images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.detectors import Detector
from trajkern.detectors.framework.batch import tensor_names, tensors_of
from trajkern.detectors.framework.chunks import Data, checked_chunks, peek
from trajkern.models import stream
from trajkern.models.readings import Perturbation
from trajkern.pipeline.head import HeadChooser
from trajkern.pipeline.record import map_keys, recorder_for
from trajkern.pipeline.run import finish_pass, training_pass
from trajkern.pipeline.split import Splits


@dataclass
class Sets:
    """This holds the data of a search, and what `Detector.fit` needs to know about the model."""

    first: Activations
    """This is the first batch of `train`."""
    train: Data
    id_val: Activations
    ood_val: Activations
    head: tuple[Any, Any] | None
    final_norm: nn.LayerNorm | None
    fitted_head: tuple[Tensor, Tensor] | None = None

    def lacks(self, detector: Detector) -> list[str]:
        """Returns the inputs of `detector` that are not here."""
        inputs = detector.inputs
        val_only = {reading.key for reading in detector.readings if isinstance(reading, Perturbation)}
        present = {
            name: all(tensors_of(acts, name) for acts in (self.id_val, self.ood_val))
            and (name in val_only or bool(tensors_of(self.first, name)))
            for name in tensor_names(inputs)
        }
        present |= {
            "labels": self.first.labels is not None,
            "val_labels": self.id_val.labels is not None,
            "head": self.head is not None,
        }
        return [name for name, is_here in present.items() if name in inputs and not is_here]


def from_activations(
    train: Data, id_val: Data, ood_val: Data, head: tuple[Any, Any] | None, final_norm: nn.LayerNorm | None
) -> Sets:
    return Sets(*peek(train, "train"), _whole(id_val, "id_val"), _whole(ood_val, "ood_val"), head, final_norm)


def from_images(
    model: nn.Module,
    layers: Sequence[str] | None,
    detectors: Sequence[Detector],
    images: tuple[Iterable[Any], Iterable[Any], Iterable[Any]],
    chooser: HeadChooser,
    progress: bool,
) -> Sets:
    """Runs the model once over each set, for all the detectors, and chooses the head as `Scorer` would."""
    recorder = recorder_for(model, detectors, layers, states=chooser.reads_states)
    recorded = stream(partial(recorder, perturb=False), images[0], progress and "Running the model on train")
    chunks = checked_chunks(recorded, "train", (), {"features", "logits", "states", *map_keys(detectors)})
    nothing_held_out = Splits(None, False, 0)
    rows = training_pass(chunks, nothing_held_out, [chooser.add])
    stored = finish_pass(next(rows), rows, detectors, nothing_held_out, chooser)
    head = chooser.choose(lacks_weights=recorder.head is None and any("head" in each.inputs for each in detectors))
    weights = head.fitted or recorder.head

    def validation(batches: Iterable[Any], name: str) -> Activations:
        record = partial(recorder, head=head.fitted, perturb=weights is not None)
        return _whole(map(head.apply, stream(record, batches, progress and f"Running the model on {name}")), name)

    train = head.apply_all(stored, recorder.device)
    id_val, ood_val = validation(images[1], "id_val"), validation(images[2], "ood_val")
    return Sets(*peek(train, "train"), id_val, ood_val, weights, recorder.final_norm, head.fitted)


def _whole(data: Data, name: str) -> Activations:
    if isinstance(data := peek(data, name)[1], Activations):
        return data
    copies = (Activations.concatenate([part]) for part in data)  # a generator may fill the same buffer again
    return Activations.concatenate(copies)
