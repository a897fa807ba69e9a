"""Defines what components may read during a fit, and the conditions that every fit runs under."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trajkern.core.devices import CPU
from trajkern.core.sampling import ClassIndex
from trajkern.core.seeds import SeedStream
from trajkern.detectors.framework.batch import Batch, Layout
from trajkern.ops import full_precision
from trajkern.splitting.hold_out import HoldOut

MAX_VAL_ROWS = 2000
VAL_SHARE = 0.15


@dataclass
class Fitting:
    """A `Fitting` holds what a component may read while it is fitted, besides the training data.

    The fit creates one, and passes it to `start` and `finish`.

    Args:
        head: The weight and bias of the model's last layer, if they were given.
        final_norm: A transformer's last LayerNorm, if it was given.
        seed: The seed of every random choice.
        progress: Whether to show progress bars.
        may_skip: Whether a component that the data does not suit is skipped, instead of failing the fit.
        chosen_device: The device that `Detector.to` asked for, if any.
        device: Where the fit runs, which is the chosen device or else the data's.
        layout: The widths of each field, such as `{"features": [512]}`.
        rows: The number of training rows so far.
        class_index: The numbers of the labels seen so far.
        skipped: The error of each component that was skipped.
        head_is_fitted: Whether the head and the logits were fitted on these rows, and are not the model's own.

    Attributes:
        sample: The first few training rows, which show what kind of data this is.
        val: In-distribution rows that no `update` has seen. They are there in `finish`, if a component needs them.
    """

    head: tuple[Tensor, Tensor] | None
    final_norm: nn.LayerNorm | None
    seed: int
    progress: bool
    may_skip: bool = False
    chosen_device: torch.device | None = None
    device: torch.device = CPU
    layout: Layout = field(default_factory=dict)
    rows: int = 0
    class_index: ClassIndex = field(default_factory=ClassIndex)
    skipped: dict[Any, ValueError] = field(default_factory=dict)
    head_is_fitted: bool = False
    sample: Batch = field(init=False)
    val: Batch = field(init=False)

    @property
    def class_count(self) -> int:
        """Returns the number of classes in the training rows so far."""
        return len(self.class_index.numbers)


@contextmanager
def fitting_arithmetic() -> Iterator[None]:
    """Suspends the caller's inference mode, no_grad, autocast and TF32.

    Read the caller's data outside this context, since reading it may run a model.
    """
    with torch.inference_mode(False), torch.enable_grad(), full_precision():
        yield


def val_rows(rows: int) -> int:
    """Returns how many of the training rows to hold out when there is no `val`, before the limit."""
    return max(round(VAL_SHARE * rows), min(10, rows // 3))


def val_hold_out(seed: int) -> HoldOut:
    """Returns the split that holds rows out of the training data when there is no `val`."""
    return HoldOut(val_rows, MAX_VAL_ROWS, (seed, SeedStream.VAL_FROM_TRAIN))
