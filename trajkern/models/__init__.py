"""From an unmodified model to `Activations`."""

from trajkern.models.batches import extract, split_batch, stream
from trajkern.models.recorder import Recorder
from trajkern.models.weights import fingerprint

__all__ = ["Recorder", "extract", "fingerprint", "split_batch", "stream"]
