"""Loads models, and records the `Activations` of a model without changing it."""

from trajkern.models.batches import extract, split_batch, stream
from trajkern.models.loading import LoadedModel, load_model
from trajkern.models.recorder import Recorder
from trajkern.models.weights import fingerprint

__all__ = ["LoadedModel", "Recorder", "extract", "fingerprint", "load_model", "split_batch", "stream"]
