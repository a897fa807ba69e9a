"""Prepares the three sets that a search reads, from activations or from a model and images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from trajkern.core.activations import Activations
from trajkern.detectors import Detector
from trajkern.detectors.framework.batch import tensor_names, tensors_of
from trajkern.detectors.framework.chunks import Data, checked_chunks, peek
from trajkern.models import stream
from trajkern.models.readings import FurtherPass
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
    read_again: Callable[[Sequence[Detector]], tuple[Activations, Activations]] | None = None
    """This returns `id_val` and `ood_val` with the readings that follow what these fitted detectors have learnt."""

    def lacks(self, detector: Detector) -> list[str]:
        """Returns the inputs of `detector` that are not here."""
        inputs = detector.inputs
        val_only = {reading.key for reading in detector.readings if isinstance(reading, FurtherPass)}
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
        unread = [reading.key for reading in detector.readings if reading.awaits_fit and not self.read_again]
        return [name for name, is_here in present.items() if name in inputs and not is_here] + unread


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

    reads_again = any(detector.reads_after_fit for detector in detectors)
    sets = {name: list(each) if reads_again else each for name, each in (("id_val", images[1]), ("ood_val", images[2]))}

    def validation(record: Callable[..., Activations]) -> list[Activations]:
        titles = {name: progress and f"Running the model on {name}" for name in sets}
        return [_whole(map(head.apply, stream(record, sets[name], titles[name])), name) for name in sets]

    def read_again(fitted: Sequence[Detector]) -> tuple[Activations, Activations]:
        late = recorder_for(model, [each for each in fitted if each.reads_after_fit], [])
        first, second = (
            earlier.replace(readings=earlier.readings | later.readings)
            for earlier, later in zip((id_val, ood_val), validation(late), strict=True)
        )
        return first, second

    train = head.apply_all(stored, recorder.scoring_device)
    id_val, ood_val = validation(partial(recorder, head=head.fitted, perturb=weights is not None))
    return Sets(*peek(train, "train"), id_val, ood_val, weights, recorder.final_norm, head.fitted, read_again)


def _whole(data: Data, name: str) -> Activations:
    if isinstance(data := peek(data, name)[1], Activations):
        return data
    copies = (Activations.concatenate([part]) for part in data)  # a generator may fill the same buffer again
    return Activations.concatenate(copies)
