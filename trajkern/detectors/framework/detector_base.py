"""Fits, scores and moves detectors, alone or together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from trajkern.core.activations import Activations, FittedHead, as_head
from trajkern.core.checks import check_seed
from trajkern.core.devices import scoring_device
from trajkern.core.errors import MissingInputError, NotFittedError, NotUpdatableError
from trajkern.detectors.framework.batch import (
    KEPT_PREFIX,
    Batch,
    Layout,
    check_layout,
    refusing_writes,
    rejecting_bad_rows,
    tensors_of,
)
from trajkern.detectors.framework.chunks import Data
from trajkern.detectors.framework.component import Component
from trajkern.detectors.framework.fitter import check_head, fit_components
from trajkern.detectors.framework.fitting import Fitting
from trajkern.detectors.framework.graph import all_components
from trajkern.detectors.framework.updating import check_updatable, updated
from trajkern.models.readings import Reading
from trajkern.ops import full_precision
from trajkern.ops.formula.op import forget_traces

DetectorType = TypeVar("DetectorType", bound="DetectorBase")

_CPU_ROWS = 1024
"""The CPU scores this many rows at a time. Larger temporaries are mapped afresh, which costs more than using them."""


class DetectorBase(Component):
    """This base holds the methods that users call on a detector. Subclass `Detector`, not this."""

    grid: ClassVar[Mapping[str, Sequence[Any]]]
    makes_heat_maps: ClassVar[bool] = False
    """This says that it reads every patch of an image, and has a `heat_map` method."""
    condition: ClassVar[str] = ""
    """If it does not run on every classifier at its default settings, this says why, as the end of a sentence."""
    required_settings: ClassVar[tuple[str, ...]] = ()
    """These settings are None until they are given, and the detector cannot be fitted without them."""
    reads_after_fit: ClassVar[bool] = False
    """This says that its reading follows what it has learnt, and so can be taken only once it is fitted."""
    _gives_scores: ClassVar[bool] = True
    """This has a batch check the shape of what `evaluate` returns."""
    _rejects_bad_rows: ClassVar[bool] = False
    """This says that `evaluate` itself gives −∞ for a row with a NaN or an infinity."""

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
        """Fits the detector on in-distribution (ID) activations. A failed fit changes nothing.

        Args:
            train: An `Activations`, or an iterable of them, which is read once.
            val: Other ID activations. Without them, a detector that needs some holds them out of `train`.
            head: The weight and bias (W, b) of the model's last layer, for detectors that need it.
            final_norm: A transformer's last LayerNorm, which `xmds` applies to every state.
            seed: The seed of every random choice.
            progress: Whether a long fit shows a progress bar on a terminal.

        Returns:
            This detector.

        Raises:
            MissingInputError: The detector needs a field, a reading or the head, and it is not there.
            TooLittleDataError: There are too few rows, classes or dimensions for the settings.
            ValueError: The data is empty, has a NaN or an infinity, or changes its widths, or the seed is invalid.
            TypeError: The data is not made of `Activations`.
        """
        fit_together([self], train, val, head, final_norm=final_norm, seed=seed, progress=progress)
        return self

    def partial_fit(
        self: DetectorType,
        train: Data,
        val: Data | None = None,
        head: tuple[Any, Any] | None = None,
        *,
        progress: bool = True,
    ) -> DetectorType:
        """Learns more rows and new classes, without reading the earlier rows again. A failed call changes nothing.

        The statistics are then those of one fit on the same rows. A detector that is not fitted yet is simply fitted.

        Args:
            train: More in-distribution `Activations`, or an iterable of them, which is read once.
            val: Other activations that are drawn like this `train`. Without them, a detector that needs some holds
                them out of `train`. They join the earlier ones in proportion to the training rows.
            head: The weight and bias (W, b) of the model's last layer, for detectors that need it.
            progress: Whether a long update shows a progress bar on a terminal.

        Returns:
            This detector.

        Raises:
            NotUpdatableError: What the detector learns cannot be added to, or it did not keep its statistics.
            MissingInputError: The data lacks a field that the fit had, or the head is needed.
            ValueError: The data is empty, has a NaN or an infinity, or has other widths or another type of label.
            TypeError: The data is not made of `Activations`.

        Examples:
            >>> from trajkern import Activations, create_detector
            >>> rows = torch.eye(3)
            >>> detector = create_detector("knn", k=1).fit(Activations(features=rows[:2]))
            >>> detector.partial_fit(Activations(features=rows[2:])).score(Activations(features=rows)).abs()
            tensor([0., 0., 0.])
        """
        check_updatable(self, self.name)
        if not self.fitted:
            return self.fit(train, val, head, progress=progress)
        if (earlier := vars(self).get("_fit_state")) is None:
            raise NotUpdatableError(
                f"this {self.name} detector does not have the statistics of its fit. If it belongs to a Scorer, call "
                "that scorer's partial_fit. If an earlier release fitted it, fit it again"
            )
        fitting = Fitting(None if head is None else as_head(head), None, earlier.seed, progress, device=self._device)
        fitting.head_is_fitted = earlier.head_is_fitted if head is None else isinstance(head, FittedHead)
        if "head" in self.inputs:
            fitting.layout = self.layout
            check_head(set(self.inputs), fitting)
        self._move_components()
        result, state = updated(self, earlier, self.layout, train, val, fitting)
        result.mark_fitted(fitting.layout, self._device)
        # One assignment, so that an interruption leaves the old detector or the new one.
        vars(self).update(vars(result), _fit_state=state, _parts=[*result._parts[:-1], self])
        return self

    def score(self, acts: Activations) -> Tensor:
        """Scores each row, higher for in-distribution inputs.

        Args:
            acts: Activations with the fields and widths that the detector was fitted on.

        Returns:
            The (N,) scores, on the activations' device. A row with a NaN or an infinity scores −∞.

        Raises:
            NotFittedError: The detector is not fitted.
            MissingInputError: The activations lack a field or a reading that the detector reads.
            ValueError: Their widths differ from those of the fit.
            TypeError: `acts` is not an `Activations`.
        """
        return score_together([self], acts)[0]

    def to(self: DetectorType, device: torch.device | str | int) -> DetectorType:
        """Moves the detector in place. Until this is called, `fit` runs on the device of its data.

        Args:
            device: Where to fit and score from now on, wherever the data is. For a device without float64, such as
                `mps`, that is the CPU.

        Returns:
            This detector.
        """
        device = scoring_device(device)
        self._device = self._chosen_device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        if self.fitted:
            self._move_components()
            self._prepare_components()
        return self

    @property
    def name(self) -> str:
        """Returns the name that `create_detector` knows this detector by."""
        return getattr(self, "kind", type(self).__name__)

    @property
    def search_space(self) -> Mapping[str, Sequence[Any]]:
        """Returns the values of each setting that `tune` tries. They are `grid`, except in a fusion."""
        return self.grid

    @property
    def readings(self) -> list[Reading]:
        """Returns what `extract` must be asked for, besides features, logits and states."""
        return readings_of([self])

    @property
    def inputs(self) -> frozenset[str]:
        """Returns the names of all that this detector needs, itself or through the components that it uses."""
        return frozenset(need for component in all_components([self]) for need in component.requirements())

    @property
    def reads_all_of_train(self) -> bool:
        """Returns whether it learns from `train`. If not, it reads only the widths, unless it holds out `val` there."""
        return any(component.learns for component in all_components([self]))

    def setting(self, name: str) -> Any:
        """Looks up a setting, which in a fusion may belong to either detector.

        Args:
            name: One of `setting_names()`.

        Returns:
            The setting's value.

        Raises:
            KeyError: There is no such setting.
        """
        return self.settings[name]

    @property
    def changed_settings(self) -> dict[str, Any]:
        """Returns the settings that differ from their defaults."""
        defaults = self.__dataclass_fields__
        return {name: value for name, value in self.settings.items() if value != defaults[name].default}

    @property
    def missing_settings(self) -> list[str]:
        """Returns the settings that must be given before a fit, and have not been."""
        detectors = (each for each in all_components([self]) if isinstance(each, DetectorBase))
        return [name for each in detectors for name in each.required_settings if getattr(each, name) is None]

    def check_required_settings(self) -> None:
        """Checks that the detector was given the settings that have no default.

        Raises:
            MissingInputError: One of them is missing.
        """
        if missing := self.missing_settings:
            raise MissingInputError(f"{self.name} has no default for {missing[0]}: pass {missing[0]}=...")

    @property
    def fitted(self) -> bool:
        """Returns whether the detector has been fitted or loaded."""
        return "_layout" in self.__dict__

    @property
    def layout(self) -> Layout:
        """Returns the widths of the activations that the detector was fitted on.

        Raises:
            NotFittedError: The detector is not fitted.
        """
        if not self.fitted:
            raise NotFittedError(f"the {self.name} detector is not fitted: call fit first")
        return self._layout

    def mark_fitted(self, layout: Layout, device: torch.device) -> None:
        """Makes the detector ready to score. Fitting and loading call it once every component has its state.

        Args:
            layout: The widths of the activations in the fit.
            device: Where the detector will score.
        """
        inputs = self.inputs
        self._layout = {name: widths for name, widths in layout.items() if name in inputs}
        # A reading that follows the fit has a key that the fit could not know.
        self._layout |= {reading.key: [] for reading in self.readings if reading.key in inputs - layout.keys()}
        self._device = device
        self._parts = all_components([self])  # existing pickles hold the components under this name
        forget_traces(self)
        self._prepare_components()

    def _prepare_components(self) -> None:
        if self._device.type == "cuda":
            self._move_components()
            with torch.no_grad():
                for component in self._parts:
                    component.prepare(self._layout)

    def _move_components(self) -> None:
        """Brings every component to this detector's device, even one that another detector shares and has moved."""
        for component in self._parts:
            component.move(self._device)


def readings_of(detectors: Iterable[DetectorBase]) -> list[Reading]:
    """Returns what any of the detectors needs from the running model, each reading once."""
    readings = (reading for each in all_components(detectors) for reading in each.own_readings())
    return list({reading.key: reading for reading in readings}.values())


def fit_together(
    detectors: Sequence[DetectorBase],
    train: Data,
    val: Data | None = None,
    head: tuple[Any, Any] | None = None,
    *,
    final_norm: nn.LayerNorm | None = None,
    seed: int = 0,
    progress: bool = True,
) -> None:
    """Fits several detectors in one pass over the data, and computes each statistic that they share once.

    Args:
        detectors: The detectors, which are fitted in place. If one fails, none changes.
        train: In-distribution `Activations`, or an iterable of them, which is read once.
        val: Other in-distribution activations. Without them, if any detector holds rows out of `train`, none is
            fitted on those rows.
        head: The weight and bias (W, b) of the model's last layer, for detectors that need it.
        final_norm: A transformer's last LayerNorm, which `xmds` applies to every state.
        seed: The seed of every random choice.
        progress: Whether a long fit shows a progress bar on a terminal.

    Raises:
        TypeError: `detectors` is empty or holds something else, or the data is not made of `Activations`.
        ValueError: The data does not suit a detector. `Detector.fit` lists the cases and their subclasses.

    Examples:
        >>> from trajkern import Activations, create_detector
        >>> train = Activations(features=torch.randn(200, 8), labels=torch.arange(200) % 2)
        >>> plain, relative = create_detector("mdspp"), create_detector("rmdspp")
        >>> fit_together([plain, relative], train)
        >>> plain.gaussians is relative.gaussians
        True
    """
    fit_each(detectors, train, val, head, final_norm, seed, progress, skip=False)


def fit_each(
    detectors: Sequence[DetectorType],
    train: Data,
    val: Data | None,
    head: tuple[Any, Any] | None,
    final_norm: nn.LayerNorm | None,
    seed: int,
    progress: bool,
    *,
    skip: bool,
) -> dict[DetectorType, ValueError]:
    """Fits as `fit_together` does, and returns the error of each detector that was skipped.

    With `skip`, a detector for which the data is too small or incomplete stays unfitted, and the others go on.
    """
    check_seed(seed)
    if not detectors or not all(isinstance(detector, DetectorBase) for detector in detectors):
        raise TypeError(f"detectors must be a list of what create_detector returns, not {detectors!r}")
    chosen = [vars(detector).get("_chosen_device") for detector in detectors]
    fitting = Fitting(None if head is None else as_head(head), final_norm, int(seed), progress, skip)
    fitting.head_is_fitted = isinstance(head, FittedHead)
    fitting.chosen_device = next(filter(None, chosen), None)
    fitted = fit_components([detector.with_settings() for detector in detectors], train, val, fitting)
    skipped = {}
    for detector, result, device in zip(detectors, fitted, chosen, strict=True):
        if result in fitting.skipped:
            skipped[detector] = fitting.skipped[result]
        else:
            detector.__dict__.update(result.__dict__)
            detector.mark_fitted(fitting.layout, device or fitting.device)
    return skipped


def score_together(detectors: Sequence[DetectorBase], acts: Activations) -> list[Tensor]:
    """Scores the same rows with several detectors, and evaluates each statistic that they share once.

    Args:
        detectors: Fitted detectors. They share statistics if they were fitted by one call of `fit_together`.
        acts: Activations with every field that any of them reads.

    Returns:
        The (N,) scores of each detector, as `Detector.score` gives them.

    Raises:
        NotFittedError: A detector is not fitted.
        MissingInputError: The activations lack a field or a reading that a detector reads.
        ValueError: Their widths differ from those of the fit.
        TypeError: `acts` is not an `Activations`.

    Examples:
        >>> from trajkern import Activations, create_detector
        >>> acts = Activations(logits=torch.tensor([[3.0, 3.0], [2.0, 2.0]]))
        >>> detectors = [create_detector("mls"), create_detector("msp")]
        >>> fit_together(detectors, acts)
        >>> [scores.tolist() for scores in score_together(detectors, acts)]
        [[3.0, 2.0], [0.5, 0.5]]
    """
    if not isinstance(acts, Activations):
        raise TypeError(f"score takes an Activations, such as Activations(features=x), not a {type(acts).__name__}")
    on_cpu = all(detector.fitted and detector._device.type == "cpu" for detector in detectors)
    if on_cpu and not torch.compiler.is_compiling() and len(acts) > _CPU_ROWS:
        blocks = (score_together(detectors, acts[row : row + _CPU_ROWS]) for row in range(0, len(acts), _CPU_ROWS))
        return [torch.cat(scores) for scores in zip(*blocks, strict=True)]
    batches: dict[torch.device, Batch] = {}
    inputs, results = [], []
    for detector in detectors:
        layout = detector.layout
        if acts.states is None and any(key.startswith(KEPT_PREFIX) for key in acts.readings):
            layout = {name: widths for name, widths in layout.items() if name != "states"}
        check_layout(acts, layout)
        inputs.append([tensor for name in layout for tensor in tensors_of(acts, name)])
        if (target := detector._device) not in batches:
            batches[target] = Batch(acts if inputs[-1][0].device == target else acts.to(target))
        for component in detector._parts:
            component.announce(batches[target])
    with torch.no_grad(), full_precision():
        for detector, tensors in zip(detectors, inputs, strict=True):
            detector._move_components()
            batch = batches[detector._device]
            if detector is not detectors[-1] and not torch.compiler.is_compiling():
                with refusing_writes(batch, detector._parts):
                    batch[detector]
            scores = batch[detector].to(tensors[0].device)
            results.append(scores if detector._rejects_bad_rows else rejecting_bad_rows(scores, tensors))
    return results
