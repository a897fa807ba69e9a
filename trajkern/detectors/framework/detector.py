"""What every detector offers: `fit`, `score` and `to`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations, as_head
from trajkern.core.checks import check_seed
from trajkern.core.errors import NotFittedError, TooLittleDataError
from trajkern.detectors.framework.batch import Batch, Layout, check_layout, rejecting_bad_rows, tensors_of
from trajkern.detectors.framework.chunks import Data
from trajkern.detectors.framework.component import Component, walk
from trajkern.detectors.framework.fitting import Fitting, fit_parts
from trajkern.models.readings import Reading
from trajkern.ops import full_precision

DetectorType = TypeVar("DetectorType", bound="Detector")

_CPU_ROWS = 1024
"""Scored at a time. The system maps larger temporaries afresh, which costs more than the arithmetic on them."""


class Detector(Component):
    """A part whose `evaluate` gives one score for each row, higher for in-distribution (ID)."""

    grid: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """The values of each setting that `tune` tries."""

    @property
    def search_space(self) -> Mapping[str, Sequence[Any]]:
        return self.grid

    @property
    def readings(self) -> list[Reading]:
        """What `extract` must be asked for, beyond the usual fields."""
        return list(dict.fromkeys(reading for part in walk([self]) for reading in part.own_readings()))

    @property
    def name(self) -> str:
        """What `create_detector` calls it."""
        return getattr(self, "kind", type(self).__name__)

    @property
    def inputs(self) -> frozenset[str]:
        """What this detector needs, itself or through its parts."""
        return frozenset(need for part in walk([self]) for need in part.requirements())

    @property
    def reads_all_of_train(self) -> bool:
        """If not, it takes only the widths from `train`, unless it must hold out its `val` there."""
        return any(part.learns for part in walk([self]))

    def setting(self, name: str) -> Any:
        return self.settings[name]

    @property
    def changed_settings(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        defaults = self.__dataclass_fields__
        return {name: value for name, value in self.settings.items() if value != defaults[name].default}

    @property
    def fitted(self) -> bool:
        return "_layout" in self.__dict__

    @property
    def layout(self) -> Layout:
        """The widths of the activations that it was fitted on."""
        if not self.fitted:
            raise NotFittedError(f"the {self.name} detector is not fitted: call fit first")
        return self._layout

    def fit(
        self: DetectorType,
        train: Data,
        val: Data | None = None,
        head: tuple[Any, Any] | None = None,
        *,
        final_norm: nn.LayerNorm | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> DetectorType:
        """Fit on ID activations, or on an iterable of them that is read once. A failed fit changes nothing.

        `val` is other ID data; a detector that needs some holds it out of `train` otherwise. `head` is the
        (W, b) of the model's last layer, and `final_norm` a transformer's last LayerNorm, for `xmds`.
        """
        fit_together([self], train, val, head, final_norm=final_norm, seed=seed, progress=progress)
        return self

    def score(self, acts: Activations) -> Tensor:
        """The (N,) scores, on the activations' device. A row with a NaN or an infinity scores −∞."""
        return score_together([self], acts)[0]

    def to(self: DetectorType, device: torch.device | str | int) -> DetectorType:
        """Move in place, to fit and score on `device` wherever the data is. Until then, `fit` follows its data."""
        self._device = self._chosen_device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        if self.fitted:
            self._gather()
        return self

    def mark_fitted(self, layout: Layout, device: torch.device) -> None:
        """For the fitter and the loader, once every part holds its state."""
        inputs = self.inputs
        self._layout = {name: widths for name, widths in layout.items() if name in inputs}
        self._device = device
        self._parts = walk([self])

    def _gather(self) -> None:
        """Bring the parts to this detector's device, even those that another detector shares and has moved."""
        for part in self._parts:
            part.move(self._device)


class ComparesClasses(Detector):
    """A detector that would give every input the same score if there were only one logit."""

    def start(self, fitting: Fitting) -> None:
        (columns,) = (
            fitting.layout["logits"] if fitting.head is None or "logits" in self.inputs else fitting.head[1].shape
        )
        if columns < 2:
            raise TooLittleDataError(
                f"{self.name} needs two logits or more. For a binary model's one logit z, pass the two logits (0, z), "
                "or give Scorer labels, so that it fits a head"
            )


def readings_of(detectors: Iterable[Detector]) -> list[Reading]:
    """What any of them needs from the running model, each once."""
    return list(dict.fromkeys(reading for detector in detectors for reading in detector.readings))


def fit_together(
    detectors: Sequence[Detector],
    train: Data,
    val: Data | None = None,
    head: tuple[Any, Any] | None = None,
    *,
    final_norm: nn.LayerNorm | None = None,
    seed: int = 0,
    progress: bool = True,
) -> None:
    """`Detector.fit` for several detectors in one pass, computing once each statistic that they share.

    Without `val`, if any of them holds out part of `train`, none is fitted on that part.
    """
    fit_each(detectors, train, val, head, final_norm, seed, progress, skip=False)


def fit_each(
    detectors: Sequence[Detector],
    train: Data,
    val: Data | None,
    head: tuple[Any, Any] | None,
    final_norm: nn.LayerNorm | None,
    seed: int,
    progress: bool,
    *,
    skip: bool,
) -> dict[Detector, ValueError]:
    """With `skip`, a detector that the data is too small or incomplete for stays unfitted, and is returned."""
    check_seed(seed)
    if not detectors or not all(isinstance(detector, Detector) for detector in detectors):
        raise TypeError(f"detectors must be a list of what create_detector returns, not {detectors!r}")
    chosen = [vars(detector).get("_chosen_device") for detector in detectors]
    fitting = Fitting(None if head is None else as_head(head), final_norm, int(seed), progress, skip)
    fitting.chosen_device = next(filter(None, chosen), None)
    fitted = fit_parts([detector.with_settings() for detector in detectors], train, val, fitting)
    skipped = {}
    for detector, result, device in zip(detectors, fitted, chosen, strict=True):
        if result in fitting.skipped:
            skipped[detector] = fitting.skipped[result]
        else:
            detector.__dict__.update(result.__dict__)
            detector.mark_fitted(fitting.layout, device or fitting.device)
    return skipped


def score_together(detectors: Sequence[Detector], acts: Activations) -> list[Tensor]:
    """`Detector.score` for several detectors, evaluating once each statistic that they share."""
    if not isinstance(acts, Activations):
        raise TypeError(f"score takes an Activations, such as Activations(features=x), not a {type(acts).__name__}")
    on_cpu = all(detector.fitted and detector._device.type == "cpu" for detector in detectors)
    if on_cpu and not torch.compiler.is_compiling() and len(acts) > _CPU_ROWS:
        blocks = (score_together(detectors, acts[row : row + _CPU_ROWS]) for row in range(0, len(acts), _CPU_ROWS))
        return [torch.cat(scores) for scores in zip(*blocks, strict=True)]
    batches: dict[torch.device, Batch] = {}
    inputs, results = [], []
    for detector in detectors:
        check_layout(acts, detector.layout)
        inputs.append([tensor for name in detector.layout for tensor in tensors_of(acts, name)])
        if (target := detector._device) not in batches:
            batches[target] = Batch(acts if inputs[-1][0].device == target else acts.to(target))
        for part in detector._parts:
            part.announce(batches[target])
    with torch.no_grad(), full_precision():
        for detector, tensors in zip(detectors, inputs, strict=True):
            detector._gather()
            results.append(rejecting_bad_rows(batches[detector._device][detector].to(tensors[0].device), tensors))
    return results
