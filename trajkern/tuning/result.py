"""Defines what a search returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trajkern.core.metrics import Metrics
from trajkern.detectors import Detector
from trajkern.pipeline.candidates import label


@dataclass(frozen=True)
class Trial:
    """A trial is the result of one detector, with one choice of settings, on the validation data.

    Attributes:
        name: The detector's name.
        settings: The values of the settings that were searched, and of any other that is not at its default.
        metrics: How well it separates the ID from the OOD validation data.
    """

    name: str
    settings: dict[str, Any]
    metrics: Metrics


@dataclass(frozen=True)
class SearchResult:
    """This is the result of `tune` or `rank_detectors`. Printing it gives a table of the trials.

    Attributes:
        best: The best detector, fitted. `Scorer(model, best)` takes its settings.
        trials: The trials, best first. The winner was chosen on these figures, so expect a little less on test data.
        skipped: Why each other candidate could not be tried.
        head: The (W, b) that a search on images fitted, if any. `best` then reads `extract(model, batches, head=head)`.
    """

    best: Detector
    trials: list[Trial]
    skipped: dict[str, str]
    head: tuple[Tensor, Tensor] | None = None

    def __str__(self) -> str:
        labels = [label(trial.name, trial.settings) for trial in self.trials]
        width = max(map(len, labels))
        rows = (
            f"{text:<{width}}  {100 * trial.metrics.auroc:5.1f}  {100 * trial.metrics.fpr95:5.1f}"
            for text, trial in zip(labels, self.trials, strict=True)
        )
        skipped = (f"Skipped {text}: {reason}" for text, reason in self.skipped.items())
        return "\n".join([f"{'':<{width}}  AUROC  FPR95", *rows, *skipped])
