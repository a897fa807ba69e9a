"""What a search returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trajkern.core.metrics import Metrics
from trajkern.detectors import Detector
from trajkern.pipeline.candidates import label


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]
    """The values of the settings that were searched, and of any other that is not at its default."""
    metrics: Metrics


@dataclass(frozen=True)
class SearchResult:
    best: Detector
    """It is fitted. `Scorer(model, best)` takes its settings."""
    trials: list[Trial]
    """Best first. Having been chosen on these figures, the winner will do a little worse on test data."""
    skipped: dict[str, str]
    """Why each other candidate could not be tried."""
    head: tuple[Tensor, Tensor] | None = None
    """The (W, b) that a search on images fitted, if any. `best` then reads `extract(model, batches, head=head)`."""

    def __str__(self) -> str:
        labels = [label(trial.name, trial.settings) for trial in self.trials]
        width = max(map(len, labels))
        rows = (
            f"{text:<{width}}  {100 * trial.metrics.auroc:5.1f}  {100 * trial.metrics.fpr95:5.1f}"
            for text, trial in zip(labels, self.trials, strict=True)
        )
        skipped = (f"Skipped {text}: {reason}" for text, reason in self.skipped.items())
        return "\n".join([f"{'':<{width}}  AUROC  FPR95", *rows, *skipped])
