"""Defines `Scorer`, which scores images with a model and a calibrated detector."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trajkern.core.activations import Labels
from trajkern.core.checks import check_count, check_seed
from trajkern.core.errors import MissingInputError, ModelMismatchError, NotFittedError, hint
from trajkern.data.batches import ImageBatches
from trajkern.data.preprocessing import Preprocess, describe_preprocessing
from trajkern.data.scale import ImageScale, one_scale, scale_of, unscaled
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.input_checks import compare_preprocessing
from trajkern.io import storage
from trajkern.models import fingerprint
from trajkern.models.advice import advice_on_model
from trajkern.models.batches import bind_call
from trajkern.models.inputs import Inputs
from trajkern.models.legacy import checked_rules
from trajkern.models.vectors import VectorRecorder
from trajkern.pipeline.calibration import checked_rate
from trajkern.pipeline.head import FitHead, checked_fit_head
from trajkern.pipeline.promise import ON_AVERAGE, Promise
from trajkern.pipeline.record import recorder_for
from trajkern.pipeline.state import check_can_go_on
from trajkern.scorer.discoveries import Outputs, checked_outputs, discoveries_in, ood_share_of
from trajkern.scorer.explanation import Explanation, as_batch_of_one, fitted_rank, neighbours_of, transitions_of
from trajkern.scorer.export import export_onnx, export_program, is_by_name
from trajkern.scorer.fitted_inputs import FittedInputCheck
from trajkern.scorer.learning import Learning, check_promise
from trajkern.scorer.output import ScorerOutput
from trajkern.scorer.run import judged, score_inputs, score_recorded, warn_if_fitted_without_masks
from trajkern.scorer.state import State
from trajkern.scorer.summary import summary


class Scorer:
    """A scorer runs an unmodified model once, and says how unusual each input is.

    It follows the model from one device to another.

    Args:
        model: Any module that takes a batch of images, text, sound or other tensors. With None, the inputs
            are vectors: (N, D) tensors, arrays or frames, or `Activations`.
        detector: A name from `list_detectors`, "patches" for heat maps, or a detector, whose settings are copied.
        false_alarm_rate: The largest expected share of in-distribution (ID) inputs that are flagged as OOD.
        confidence: The probability, over the draw of the calibration samples, that this very fit flags at most that
            share. Each p-value is then an upper bound. With None, the rate holds on average over fits.
        per_class: Whether the rate holds for each predicted class, against whose samples a p-value is then taken.
            `confidence` is for all classes at once. A warning names the classes with too few samples.
        layers: Names from `model.named_modules()` to record in place of the native blocks.
        fit_head: Whether to fit a linear head. By default one is fitted only if the model does not predict the labels.
            "path" fits path probes, as `PathClassifier` does.
        seed: The seed of the splits and the fit.
        precision: "bfloat16" or "float16" runs the model under autocast, and "float32" switches autocast off, in every
            fit and call. The file keeps it. With None, the caller's autocast applies.
        **settings: The detector's settings, such as `k`.

    Raises:
        TypeError: The model is not a module that can be recorded, or the detector has no setting of a given name.
        ValueError: There is no such detector or layer, or an argument is out of range.

    Examples:
        >>> _ = torch.manual_seed(0)
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
        >>> images, labels = torch.randn(240, 3, 6, 6), torch.arange(240) % 2
        >>> train, val = [(images[:200], labels[:200])], [(images[200:], labels[200:])]
        >>> scorer = Scorer(model, "knn", fit_head=False, k=5).fit(train, val)
        >>> scorer(images[:2] + 10).is_ood.tolist()
        [True, True]
        >>> len(scorer.explain(images[0], neighbours=3).neighbours)
        3
        >>> scorer.save("scorer.safetensors")
        >>> Scorer.load("scorer.safetensors", model).calibration_size
        40
    """

    # So that setting an attribute which has no effect, such as `scorer.k`, is refused.
    __slots__ = (
        "__weakref__",
        "_fit_head",
        "_fitted_inputs",
        "_model",
        "_promise",
        "_rate",
        "_recipe",
        "_recorder",
        "_seed",
        "_state",
    )

    def __init__(
        self,
        model: nn.Module | None,
        detector: str | Detector = "default",
        false_alarm_rate: float = 0.05,
        *,
        confidence: float | None = None,
        per_class: bool = False,
        layers: Sequence[str] | None = None,
        fit_head: FitHead = None,
        seed: int = 0,
        precision: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(
                f"model must be a torch.nn.Module, or None for vectors, not a {type(model).__name__}"
                + advice_on_model(model)
            )
        if model is None and precision is not None:
            raise ValueError("precision says how to run a model, and there is none: leave it out for vectors")
        check_seed(seed)
        self._recipe = _recipe_of(detector, settings)
        self._rate = checked_rate(false_alarm_rate)
        self._promise = Promise.checked(confidence, per_class)
        if per_class and self._recipe.makes_heat_maps:
            raise ValueError("a heat map has one threshold, so per_class cannot be used: fit a scorer for each class")
        self._fit_head = checked_fit_head(fit_head)
        self._seed = int(seed)
        self._model = model
        self._recorder = (
            VectorRecorder(layers, self._recipe.readings)
            if model is None
            else recorder_for(model, [self._recipe], layers, states=self._fit_head == "path", precision=precision)
        )
        self._state: State | None = None
        self._fitted_inputs = FittedInputCheck()

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        of_subclass, slots = state
        later = {"_promise": ON_AVERAGE, "_fitted_inputs": FittedInputCheck()}  # earlier releases pickled neither
        for name, value in (later | slots | (of_subclass or {})).items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        """Shows the settings and what was fitted: the blocks, the head, the split's sizes and the fit's warnings."""
        return summary(self._model, self.detector, self._rate, self._promise, self.layers, self._state)

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        progress: bool = True,
        distributed: bool = False,
    ) -> "Scorer":
        """Chooses the head, fits the detector and calibrates the threshold. A failed fit changes nothing.

        Args:
            train: Batches of ID (inputs, labels), which are read once. Some detectors need no labels. A third item in
                a batch gives the names that explanations show. Without a model, one bare batch will do.
            val: ID batches that the model was not trained on, to calibrate on. They are read once. Without them, rows
                are held out of `train`, which keeps the rate only if the model was not trained on those.
            progress: Whether to show progress bars when standard error is a terminal.
            distributed: Whether `train` and `val` are this process's shares, which may be empty. Every process of the
                `torch.distributed` group makes the same call, and ends with the scorer of all the shares.

        Returns:
            This scorer.

        Raises:
            CalibrationError: There are too few calibration samples for the false-alarm rate.
            DistributedFitError: Another process failed or died, or has another model or other settings.
            NotUpdatableError: The fit is distributed, but what the detector or the head learns does not add up.
            MissingInputError: The detector or `per_class` needs labels or logits, and there are none.
            TooLittleDataError: There are too few rows for the detector.
            ValueError: The data is empty, or the model makes a NaN or an infinity of it.

        Warns:
            CalibrationWarning: The rate may not hold: the model was probably trained on the calibration samples,
                `val` overlaps `train`, a loader augments at random, or with `per_class` a class has too few samples.
                `print(scorer)` repeats the fit's warnings.
        """
        scale = one_scale(*_scales_of(train, val))
        learning = self._learning(progress)
        if self._recipe.makes_heat_maps:  # the places of the patches hold for one size of image
            learning = replace(learning, recorder=learning.recorder._untraced())
        recorder = learning.recorder
        if not distributed:
            state = learning.fit(self._recipe, train, val)
        else:
            state, layers = learning.fit_distributed(self._recipe, train, val)
            if self._model is not None and recorder.layers is None:  # this process had no rows to find them with
                recorder = recorder_for(self._model, [self._recipe], layers, precision=self.precision)
        self._state, self._recorder = replace(state, image_scale=scale), recorder
        return self

    def partial_fit(self, train: Any, val: Any = None, *, progress: bool = True) -> "Scorer":
        """Learns more rows and new classes, without the earlier rows. A failed call changes nothing.

        The statistics are then those of one fit on the same rows, and the head and the threshold follow. A scorer that
        is not fitted yet is simply fitted.

        Args:
            train: More batches of ID (inputs, labels), as for `fit`.
            val: ID batches that are drawn like this `train`. Without them, rows are held out of `train`. Either kind
                joins the earlier calibration samples in proportion to the training rows that it stands for.
            progress: Whether to show progress bars when standard error is a terminal.

        Returns:
            This scorer.

        Raises:
            NotUpdatableError: What the detector or the head learns does not add up, or the file lacked the statistics.
            CalibrationError: Too few calibration samples can stand for the old and the new data in proportion.
            ModelMismatchError: The model's weights have changed since the fit.
            ValueError: The data is empty, has another type of label, or gives a NaN or an infinity.

        Warns:
            CalibrationWarning: The rate may not hold, as for `fit`, or the calibration set had to shrink.
        """
        if self._state is None:
            check_can_go_on(self._recipe, self._fit_head, "go on learning")
            return self.fit(train, val, progress=progress)
        one_scale(self.image_scale, *_scales_of(train, val))
        self._state = self._learning(progress).update(self._state_on_model_device(), train, val)
        return self

    def calibrate(self, batches: Any, *, confidence: float | None = None, progress: bool = True) -> "Scorer":
        """Replaces the calibration set, and so the threshold. Scores stay as they are. A failed call changes nothing.

        Args:
            batches: ID batches that are drawn like the inputs to come, and that neither the model nor the scorer was
                fitted on. They are read once, and need no labels.
            confidence: A new `confidence`, which the earlier samples may have been too few for. By default it stays.
            progress: Whether to show a progress bar when standard error is a terminal.

        Returns:
            This scorer.

        Raises:
            CalibrationError: There are too few samples for the false-alarm rate.
            NotFittedError: The scorer has not been fitted.
            ValueError: The data is empty, or the model makes a NaN or an infinity of it.

        Warns:
            CalibrationWarning: The samples duplicate rows of the detector's bank, or a loader augments at random.
        """
        one_scale(self.image_scale, *_scales_of(batches))
        promise = self._promise if confidence is None else Promise.checked(confidence, self.per_class)
        learning = replace(self._learning(progress), promise=promise)
        self._state, self._promise = learning.calibrate(self._state_on_model_device(), batches), promise
        return self

    def __call__(self, inputs: Any = None, *args: Any, **kwargs: Any) -> ScorerOutput:
        """Scores one batch, without waiting for a GPU. The scorer is called as the model is.

        Args:
            inputs: The model's first input as a tensor or an array, or a whole batch: an (inputs, labels) pair or a
                dict, whose keys go to the model if its `forward` names them.
            *args: The model's further inputs.
            **kwargs: The model's inputs by name, such as `input_ids` and `attention_mask`.

        Returns:
            The logits, scores, p-values and flags, and for "patches" the heat maps and masks.

        Raises:
            NotFittedError: The scorer has not been fitted.
            ValueError: The detector is "patches", and the images have another size than the fit's.

        Warns:
            FittedInputWarning: On a CPU, the default detector finds most inputs among its training rows: use `audit`.
        """
        state = self._state_on_model_device()
        call = self._bind(inputs, args, kwargs)
        state.check_inputs(call.tensors)
        try:
            with self._fitted_inputs.watching(state.device):
                scored = score_inputs(self._recorder, state.detector, state.head, call)
        except RuntimeError as error:
            if state.inputs is not None:
                state.inputs.explain_failure(call.tensors, error)
            raise
        warn_if_fitted_without_masks(self._recorder, state, call)
        return judged(scored, state.calibration, self._rate, state.head.classes)

    def discoveries(self, outputs: Outputs, false_discovery_rate: float = 0.1) -> torch.Tensor:
        """Chooses which inputs of a batch to flag, so that few of the flagged ones are in-distribution (ID).

        This is the Benjamini–Hochberg procedure. It follows `per_class`, but not `false_alarm_rate` or `confidence`.

        Args:
            outputs: What this scorer returned for the batch, or for each part of it. An iterable is read once.
            false_discovery_rate: The largest expected share of ID inputs among those that are flagged.

        Returns:
            One flag for each input, on the CPU.

        Raises:
            NotFittedError: The scorer has not been fitted.
            TypeError: `outputs` are not a scorer's results.
            ValueError: The rate is not between 0 and 1.

        Warns:
            CalibrationWarning: The outputs seem to be another scorer's.
            SmallDataWarning: The calibration set is too small to flag any input, or some that score below all of it.
        """
        rate = checked_rate(false_discovery_rate, "false_discovery_rate")
        calibration = self._fitted_state().calibration
        return discoveries_in(checked_outputs(outputs, calibration, self._rate), calibration, rate)

    def ood_share(self, outputs: Outputs) -> float:
        """Estimates what share of a batch is OOD, by Storey's method. OOD inputs that score like ID ones are missed.

        Args:
            outputs: What this scorer returned for the batch, or for each part of it. An iterable is read once.

        Returns:
            The share. For m inputs and n calibration samples, its standard error is up to √(1/m + 1/n).

        Raises:
            NotFittedError: The scorer has not been fitted.
            TypeError: `outputs` are not a scorer's results.
            ValueError: There are no inputs.

        Warns:
            CalibrationWarning: The outputs seem to be another scorer's.
        """
        calibration = self._fitted_state().calibration
        return ood_share_of(checked_outputs(outputs, calibration, self._rate), calibration)

    def explain(self, image: Any = None, neighbours: Any = 5, *args: Any, **kwargs: Any) -> Explanation:
        """Shows an image's surprise at each transition beside the ID range, and its nearest training images.

        For "patches" it shows the heat map instead.

        Args:
            image: One preprocessed image or other input, or a batch of one, in any form that a call takes.
            neighbours: How many training images to list. A tensor or an array here is the model's second input.
            *args: The model's further inputs.
            **kwargs: The model's inputs by name.

        Returns:
            The explanation.

        Raises:
            MissingInputError: The detector keeps neither a trajectory nor a bank, or its file lacks what is needed.
            NotFittedError: The scorer has not been fitted.
            ValueError: There is not exactly one image, or it gives a NaN or an infinity.
        """
        if getattr(neighbours, "ndim", 0):
            neighbours, args = 5, (neighbours, *args)
        check_count("neighbours", neighbours)
        state = self._state_on_model_device()
        if state.evidence is None:
            raise MissingInputError("this scorer's file does not hold what an explanation needs: fit it again")
        if not state.evidence.tensors and not state.detector.makes_heat_maps:
            raise MissingInputError(
                f"{state.detector.name} keeps neither a trajectory nor the training features: "
                f"use the default detector, or {state.detector.name}+trajectory"
            )
        call = self._bind(image, args, kwargs, one=True)
        call = as_batch_of_one(call, self._recorder._input_rank or fitted_rank(state, call))
        state.check_inputs(call.tensors)
        acts = self._recorder(call, state.head.fitted)
        warn_if_fitted_without_masks(self._recorder, state, call)
        scored = score_recorded(state.detector, state.head, call.main.to(state.device), acts)
        out = judged(scored, state.calibration, self._rate, state.head.classes)
        if not out.score.isfinite().all():
            raise ValueError("this image, or what the model makes of it, has a NaN or an infinity")
        return Explanation(
            None if out.label is None else out.label.tolist()[0],
            float(out.score),
            float(out.p_value),
            bool(out.is_ood),
            transitions_of(
                state.detector, state.evidence, acts, state.vectors.blocks if state.vectors else self.layers or []
            ),
            neighbours_of(state.detector, state.evidence, acts, neighbours),
            "vectors" if state.vectors else "images",
            None if out.heat_map is None else out.heat_map[0].cpu(),
            self.heat_threshold,
        )

    def save(
        self,
        path: storage.FilePath,
        metadata: Mapping[str, str] | None = None,
        *,
        preprocess: Any = None,
        updatable: bool = True,
    ) -> None:
        """Writes everything but the model to one safetensors file. If that fails, an earlier file stays whole.

        Args:
            path: The file.
            metadata: Strings to keep in the file, which `storage.read_metadata` returns.
            preprocess: The timm or torchvision transform, or the Hugging Face image processor, that prepared the fit's
                images. The file describes it, and the command line and a loaded scorer's `preprocess` rebuild it.
                It keeps any `ImageScale` that was applied to it, or to the fit's `ImageBatches`.
            updatable: Whether to keep the statistics and the held-out rows that `partial_fit` needs. Without them the
                file is smaller, and still scores, explains and can be calibrated.

        Raises:
            NotFittedError: The scorer has not been fitted.
            OSError: The file cannot be written.
            TypeError: The metadata are not strings, or the labels are of a type that a file cannot hold.
            ValueError: `preprocess` has a step that cannot be described, such as a lambda or a random one, or
                another image scale than the fit's.
        """
        state = self._fitted_state()
        if preprocess is not None:
            described = describe_preprocessing(unscaled(preprocess))
            compare_preprocessing(described, state.inputs.profiles if state.inputs else {})
            state = replace(state, preprocess=described, image_scale=one_scale(state.image_scale, scale_of(preprocess)))
        description, tensors = (state if updatable else replace(state, pipeline=None)).dump()
        options = {
            "false_alarm_rate": self._rate,
            "layers": self.layers,
            "fit_head": self._fit_head,
            "seed": self._seed,
            "recording_rules": self._recorder._rules,
        }
        storage.write(path, {**description, "options": options}, tensors, metadata or {})

    def export(self, example: Any = None, *args: Any, **kwargs: Any) -> torch.export.ExportedProgram:
        """Exports the model and the scorer as one program of torch's own operators.

        Args:
            example: A batch of images. The program takes any number of images of that shape. Other inputs are given as
                to a call, and the program takes them in the same way, those of a dict by keyword. Their lengths may
                vary where the model allows it.
            *args: The model's further inputs.
            **kwargs: The model's inputs by name.

        Returns:
            A program that returns a dict with the fields of `ScorerOutput`. Where labels are not integers, its `label`
            indexes `classes`.

        Raises:
            ExportError: The detector takes the model's gradient.
            NotFittedError: The scorer has not been fitted.
            ValueError: `example` is not a batch of at least one image.
        """
        state, call = self._state_on_model_device(), self._bind(example, args, kwargs)
        return export_program(self._recorder, state, self._rate, call, by_name=is_by_name(example, call))

    def export_onnx(self, example: Any, path: storage.FilePath) -> None:
        """Writes the program of `export` as an ONNX file, whose input is named `images`, or `vectors`.

        Args:
            example: A batch of images. The file takes any number of images of that shape. For a model with several
                inputs it is a dict of them, and the file's inputs have their names.
            path: The file.

        Raises:
            ExportError: The detector takes the model's gradient, or torch is older than 2.8.
            ImportError: onnx or onnxscript is not installed.
            NotFittedError: The scorer has not been fitted.
        """
        export_onnx(self.export(example), self._fitted_state(), path)

    @classmethod
    def load(
        cls, path: storage.FilePath, model: nn.Module | None = None, *, check_weights: bool = True, verify: bool = False
    ) -> "Scorer":
        """Opens a saved scorer, and checks the file against its checksums.

        Args:
            path: The file that `save` wrote.
            model: The model that the scorer was fitted on, or None if it was fitted on vectors.
            check_weights: Whether to refuse a model with other weights.
            verify: Whether also to check a bank's rows of 1 GiB or more, which means reading them.

        Returns:
            The fitted scorer, on the model's device.

        Raises:
            FileFormatError: The file is damaged, is not a scorer, or comes from a newer release.
            FileNotFoundError: There is no such file.
            ModelMismatchError: The model's weights are not those of the fit, or only one of the two has a model.
        """
        if isinstance(path, nn.Module):
            raise TypeError("the file comes first, and then the model: call Scorer.load(path, model)")
        with storage.read(path, verify=verify) as (description, tensors):
            state = State.restore(description, tensors)
            options = _checked_options(**description["options"])
            rules = checked_rules(description["options"].get("recording_rules", 1))
        if (model is None) != (state.vectors is not None):
            raise ModelMismatchError(
                f"{path} was fitted with a model, which it does not hold: pass it, as in Scorer.load(path, model)"
                if model is None
                else f"{path} was fitted on vectors, with no model: load it with Scorer.load(path)"
            )
        if model is not None and check_weights and fingerprint(model) != state.model_fingerprint:
            average = ". If load_model took a moving average, which earlier releases never did, pass it ema=False"
            raise ModelMismatchError(
                f"{path} was fitted on a model with other weights: load those, or fit again. "
                f"For the same model at another precision, pass check_weights=False{average if rules == 1 else ''}"
            )
        scorer = cls(model, state.detector, precision=state.precision, **vars(state.calibration.promise), **options)
        scorer._recorder._rules = rules
        scorer._state = replace(state, checks_weights=check_weights).to(scorer._recorder.scoring_device)
        return scorer

    def to(self, device: torch.device | str) -> "Scorer":
        """Moves the scorer, and its model if it has one. Inputs are copied to that device, and results stay on it.

        A device without float64, such as `mps`, runs only the model. The detector and the results are then on the CPU.

        Args:
            device: Where to fit and to score.

        Returns:
            This scorer.
        """
        self._recorder.model.to(device)
        if self._state is not None:
            self._state_on_model_device()
        return self

    @property
    def false_alarm_rate(self) -> float:
        """Returns the rate. It can be set after `fit`, as far down as the calibration samples allow."""
        return self._rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        rate = checked_rate(rate)
        if self._state is not None:
            check_promise(self._state, rate, "calibrate on more first, or fit again at that rate")
        self._rate = rate

    @property
    def confidence(self) -> float | None:
        """Returns the probability that the rate holds for this fit, or None. It can be set after `fit` too."""
        return self._promise.confidence

    @confidence.setter
    def confidence(self, confidence: float | None) -> None:
        promise = Promise.checked(confidence, self.per_class)
        if self._state is not None:
            state = replace(self._state, calibration=self._state.calibration.with_confidence(promise.confidence))
            check_promise(state, self._rate, "calibrate with more first")
            self._state = state
        self._promise = promise

    @property
    def per_class(self) -> bool:
        """Returns whether the rate holds for each predicted class."""
        return self._promise.per_class

    @property
    def model(self) -> nn.Module | None:
        """Returns the model that was passed in, not a copy."""
        return self._model

    @property
    def precision(self) -> str | None:
        """Returns the precision that the model is run in, or None if that is left to the caller."""
        return self._recorder.precision

    @property
    def columns(self) -> tuple[str, ...] | None:
        """Returns the names of the vectors' columns, if the scorer was fitted on a frame."""
        vectors = self._fitted_state().vectors
        return vectors.columns if vectors else None

    @property
    def detector(self) -> Detector:
        """Returns the detector, which is fitted after `fit`."""
        return self._recipe if self._state is None else self._state.detector

    @property
    def layers(self) -> list[str] | None:
        """Returns the names of the recorded blocks, or None if the model must first run to find them."""
        return self._recorder.layers

    @property
    def classes(self) -> Labels | None:
        """Returns the label of each column of the logits, or None where the label is the column's index."""
        return self._fitted_state().head.classes

    @property
    def cautions(self) -> tuple[str, ...]:
        """Returns the warnings that the fit gave, which its file keeps, and any of classes too small for the rate."""
        return self._fitted_state().cautions_at(self._rate)

    @property
    def preprocess(self) -> Preprocess | None:
        """Returns the function from an RGB image to a model's input that a loaded file describes, or else None."""
        return None if self._state is None else self._state.scaled_preprocess

    @property
    def image_scale(self) -> ImageScale | None:
        """Returns the levels that were black and white in the fit's image files, or None if the fit was not told."""
        return None if self._state is None else self._state.image_scale

    @property
    def head_fitted(self) -> bool:
        """Returns whether logits and labels come from a fitted head, not from the model's own."""
        return self._fitted_state().head.fitted is not None

    @property
    def calibration_size(self) -> int:
        """Returns the number of calibration samples, n. No p-value is below 1 / (n + 1)."""
        return len(self._fitted_state().calibration)

    @property
    def calibration_scores(self) -> torch.Tensor:
        """Returns a copy of the calibration samples' scores, in ascending order."""
        return self._fitted_state().calibration.scores.clone()

    @property
    def heat_threshold(self) -> float | None:
        """Returns the heat above which `mask` marks a pixel, or None if the detector makes no heat maps."""
        state = self._fitted_state()
        return -state.calibration.threshold(self._rate) if state.detector.makes_heat_maps else None

    def _learning(self, progress: bool) -> Learning:
        return Learning(self._model, self._recorder, self._rate, self._promise, self._fit_head, self._seed, progress)

    def _bind(self, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any], one: bool = False) -> Inputs:
        if vectors := self._fitted_state().vectors:
            return vectors.bind(inputs, *args, one=one, **kwargs)
        return bind_call(self._recorder, inputs, *args, **kwargs)

    def _fitted_state(self) -> State:
        if self._state is None:
            raise NotFittedError("this Scorer is not fitted: call fit, or Scorer.load, first")
        return self._state

    def _state_on_model_device(self) -> State:
        state, device = self._fitted_state(), self._recorder.scoring_device
        if state.device != device:
            state = self._state = state.to(device)
        return state


def _recipe_of(detector: str | Detector, settings: dict[str, Any]) -> Detector:
    """Returns the detector with its settings, and tells a slip in the scorer's own arguments from one in those."""
    if isinstance(detector, float):
        raise TypeError(f"detector must be a name or a Detector: for a rate, pass false_alarm_rate={detector}")
    try:
        return as_detector(detector, **settings)
    except TypeError as error:
        for name in settings:
            if f"no setting {name!r}" in str(error) and (close := hint(name, inspect.signature(Scorer).parameters, "")):
                raise TypeError(f"there is no setting {name!r}; {close}") from error
        raise


def _checked_options(false_alarm_rate: Any, layers: Any, fit_head: Any, seed: Any, **_: Any) -> dict[str, Any]:
    """Checks a file's options before the constructor does, so that a bad one is reported as damage."""
    check_seed(seed)
    if not isinstance(layers, list | None) or not all(isinstance(name, str) for name in layers or ()):
        raise TypeError(f"layers must be a list of names, not {layers!r}")
    rate = checked_rate(false_alarm_rate)
    return {"false_alarm_rate": rate, "layers": layers, "fit_head": checked_fit_head(fit_head), "seed": seed}


def _scales_of(*sources: Any) -> list[ImageScale | None]:
    return [source.image_scale for source in sources if isinstance(source, ImageBatches)]
