"""Takes a model's pass over the user's images to a fitted head and detector."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import chain
from typing import Any

from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.errors import MissingInputError
from trajkern.detectors import Detector
from trajkern.detectors.framework.chunks import checked_chunks
from trajkern.detectors.framework.spool import Spool
from trajkern.models import Recorder, stream
from trajkern.models.readings import MapReading
from trajkern.scorer.head import FitHead, Head, HeadChooser
from trajkern.scorer.shelf import TICKET, Shelf
from trajkern.scorer.splits import Uncalibrated
from trajkern.scorer.witness import POSITION, Witness


class Fit:
    """One run, which fits `detector` in place."""

    def __init__(
        self,
        recorder: Recorder,
        detector: Detector,
        splits: Uncalibrated,
        fit_head: FitHead,
        seed: int,
        progress: bool,
    ) -> None:
        self._recorder, self._detector, self._seed, self._progress = recorder, detector, seed, progress
        self._splits = splits
        self._chooser = HeadChooser(fit_head, seed, progress)
        self._shelf = Shelf(recorder) if recorder.perturbations else None
        self.witness = Witness(detector)

    def run(self, train: Iterable[Any], val: Iterable[Any] | None) -> tuple[Head, list[Tensor]]:
        """The head, and the calibration rows' scores."""
        with closing(self._shelf) if self._shelf else nullcontext():
            if val is not None:  # first, so that too small a val is refused before the long work
                self._splits.divide_val(self._chooser.glance(self._record(val, "val")))
            rows = self.witness.watch(self._splits.fit_rows(self._record(train, "train")))
            head = self._fit_detector(self._chooser.watch(self._shelf.dropping(rows) if self._shelf else rows))
            scores = []
            for part in self._held_out(self._splits.calibration, head):
                scores.append(self._detector.score(part))
                self.witness.calibrate(part)
        return head.to(self._recorder.device), scores

    def _record(self, batches: Iterable[Any], name: str) -> Iterator[Activations]:
        inputs = self._detector.inputs
        needs = {reading.key for reading in self._detector.readings if isinstance(reading, MapReading)}
        if "states" in inputs or self._chooser.reads_states:
            needs.add("states")
        if "val_labels" in inputs or ("labels" in inputs and name == "train"):
            needs.add("labels")
        record = self._shelf.record if self._shelf else self._recorder
        number = self.witness.number if name == "train" else None
        recorded = stream(record, batches, self._progress and f"Running the model on {name}", number)
        return checked_chunks(recorded, name, needs, optional=("features", "logits", TICKET, POSITION))

    def _fit_detector(self, rows: Iterator[Activations]) -> Head:
        detector, recorder = self._detector, self._recorder
        first = next(rows)  # the recorder knows the model's structure once it has run
        options: dict[str, Any] = {"final_norm": recorder.final_norm, "seed": self._seed, "progress": self._progress}
        needs_head = bool(detector.inputs & {"logits", "head"})
        waiting: Iterable[Activations] = [first]
        if not detector.reads_all_of_train:
            if self._splits.holds_out or self._chooser.wants_more:
                deque(rows, maxlen=0)
        elif needs_head:
            waiting = Spool(chain([first], rows))  # the logits depend on the choice of head
        else:
            detector.fit(chain([first], rows), self._splits.val_rows(), **options)
            return self._chooser.choose()

        head = self._chooser.choose()
        if needs_head and head.fitted is None and first.logits is None:
            raise MissingInputError(
                f"{detector.name} needs logits, but the model has no head: pass labels and let Scorer fit one"
            )
        fit_rows = (head.apply(part.to(recorder.device)) for part in waiting)
        detector.fit(fit_rows, self._held_out(self._splits.val_rows(), head), head.fitted or recorder.head, **options)
        return head

    def _held_out(self, chunks: Iterable[Activations], head: Head) -> Iterator[Activations]:
        for chunk in chunks:
            rows = head.apply(chunk.to(self._recorder.device))
            yield self._shelf.perturbed(rows, head.fitted) if self._shelf else rows
