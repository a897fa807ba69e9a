"""What every detector offers: `fit`, `score` and `to`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from trajkern.activations import Activations, as_tensor
from trajkern.detectors.batch import Batch, Layout, check_layout, rejecting_bad_rows, tensors_of
from trajkern.detectors.checks import check_seed
from trajkern.detectors.chunks import Data
from trajkern.detectors.fitting import Fitting, fit_parts
from trajkern.detectors.part import Part, walk
from trajkern.errors import NotFittedError
from trajkern.ops import full_precision

DetectorType = TypeVar("DetectorType", bound="Detector")


class Detector(Part):
    """A part whose `evaluate` gives one score for each row, higher for in-distribution (ID)."""

    @property
    def name(self) -> str:
        """What `create_detector` calls it."""
        return getattr(self, "kind", type(self).__name__)

    @property
    def inputs(self) -> frozenset[str]:
        """What this detector needs, itself or through its parts."""
        return frozenset(need for part in walk([self]) for need in part.needs)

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
        self._layout = {name: widths for name, widths in layout.items() if name in self.inputs}
        self._device = device
        self._parts = walk([self])

    def _gather(self) -> None:
        """Bring the parts to this detector's device, even those that another detector shares and has moved."""
        for part in self._parts:
            part.move(self._device)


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
    check_seed(seed)
    if not detectors or not all(isinstance(detector, Detector) for detector in detectors):
        raise TypeError(f"detectors must be a list of what create_detector returns, not {detectors!r}")
    chosen = [vars(detector).get("_chosen_device") for detector in detectors]
    fitting = Fitting(None if head is None else _checked_head(head), final_norm, int(seed), progress)
    fitting.chosen_device = next(filter(None, chosen), None)
    fitted = fit_parts([detector.with_settings() for detector in detectors], train, val, fitting)
    for detector, result, device in zip(detectors, fitted, chosen, strict=True):
        detector.__dict__.update(result.__dict__)
        detector.mark_fitted(fitting.layout, device or fitting.device)


def score_together(detectors: Sequence[Detector], acts: Activations) -> list[Tensor]:
    """`Detector.score` for several detectors, evaluating once each statistic that they share."""
    if not isinstance(acts, Activations):
        raise TypeError(f"score takes an Activations, such as Activations(features=x), not a {type(acts).__name__}")
    batches: dict[torch.device, Batch] = {}
    results = []
    with torch.no_grad(), full_precision():
        for detector in detectors:
            check_layout(acts, detector.layout)
            detector._gather()
            tensors = [tensor for name in detector.layout for tensor in tensors_of(acts, name)]
            source, target = tensors[0].device, detector._device
            if target not in batches:
                batches[target] = Batch(acts if source == target else acts.to(target))
            results.append(rejecting_bad_rows(batches[target][detector].to(source), tensors))
    return results


def _checked_head(head: tuple[Any, Any]) -> tuple[Tensor, Tensor]:
    """Float32 copies, so that training the model further cannot reach a fitted detector."""
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise ValueError(f"head must be W (C, D) and b (C,), as a pair, not a {type(head).__name__}")
    weight = as_tensor(head[0], "the head's W")
    bias = weight.new_zeros(weight.shape[:1]) if head[1] is None else as_tensor(head[1], "the head's b")
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        raise ValueError(f"head must be W (C, D) and b (C,), not {tuple(weight.shape)} and {tuple(bias.shape)}")
    return weight.detach().to(torch.float32, copy=True), bias.detach().to(torch.float32, copy=True)
