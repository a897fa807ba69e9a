"""Measures what one fitted detector costs by itself: its time to score, its share of the model's work, and its size."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trajkern.detectors import Detector
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.serialise import encode

COST_COLUMNS = ("score_ms", "extra_ms", "extra_passes", "forward_ms", "size_bytes")

_MOST_REPEATS = 5
_ENOUGH_SECONDS = 0.1


def milliseconds(work: Callable[[], Any], device: torch.device) -> float:
    """Returns the least time that `work` takes in a few calls, after one that warms it up."""
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    work()
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _ENOUGH_SECONDS:
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def saved_bytes(detector: Detector) -> int | None:
    """Returns the size of all that a file holds for it to score, or None if a file cannot hold that."""
    tensors: dict[str, Tensor] = {}
    try:
        states = [encode(each.state, str(number), tensors) for number, each in enumerate(all_components([detector]))]
    except (TypeError, AttributeError):  # a user's value of another type, or a field that the fit did not set
        return None
    return len(json.dumps(states)) + sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
