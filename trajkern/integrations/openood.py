"""Adapts any detector to OpenOOD's postprocessor interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from trajkern import tuning
from trajkern.core.errors import MissingInputError, NotFittedError
from trajkern.core.optional import import_optional
from trajkern.core.progress import progress_bar
from trajkern.detectors import Detector
from trajkern.detectors.framework.registry import as_detector
from trajkern.integrations.bound import BoundDetector

if not TYPE_CHECKING:
    import_optional(
        "openood.postprocessors",
        "git+https://github.com/Jingkang50/OpenOOD, and then what docs/reference/integrations.md lists",
    )
from openood.postprocessors import BasePostprocessor


class OpenOodPostprocessor(BasePostprocessor):
    """This postprocessor runs a detector in OpenOOD's `Evaluator(net, id_name, postprocessor=...)`.

    The network's own head is always used.

    Args:
        detector: A name from `list_detectors`, or a detector, whose settings are copied.
        tune: Whether `setup` searches the detector's grid on OpenOOD's ID and OOD validation sets, as its protocol
            does. Settings that are given here, or changed on the detector, stay as they are.
        layers: Names from `net.named_modules()` to record in place of the native blocks.
        seed: The seed of the splits and the fit.
        **settings: The detector's settings, such as `k`.
    """

    # `setup` tunes over cached activations. The Evaluator's search would run the network for each point, and not refit.
    APS_mode = False
    hyperparam_search_done = True

    def __init__(
        self,
        detector: str | Detector = "default",
        *,
        tune: bool = True,
        layers: Sequence[str] | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(None)
        self._recipe, self._layers, self._seed = as_detector(detector, **settings), layers, seed
        space, given = self._recipe.search_space, settings | self._recipe.changed_settings
        self.args_dict = {name: list(values) for name, values in space.items() if name not in given}
        self._tune = tune
        self._bound: BoundDetector | None = None
        self._net: nn.Module | None = None

    @property
    def detector(self) -> Detector:
        return self._recipe if self._bound is None else self._bound.detector

    def setup(self, net: nn.Module, id_loader_dict: Mapping[str, Any], ood_loader_dict: Mapping[str, Any]) -> None:
        """Fits the detector, and tunes it if that was asked for.

        Args:
            net: The network.
            id_loader_dict: The ID loaders named "train" and, optionally, "val".
            ood_loader_dict: The OOD loaders, of which tuning reads the one named "val".

        Raises:
            MissingInputError: Tuning lacks one of the loaders named "val".
        """
        train, val = id_loader_dict["train"], id_loader_dict.get("val")
        if self._tune and self.args_dict:
            if val is None or "val" not in ood_loader_dict:
                raise MissingInputError("tuning needs the ID and the OOD loader named val: pass them, or tune=False")
            options: dict[str, Any] = {"model": net, "layers": self._layers, "fit_head": False, "seed": self._seed}
            best = tuning.tune(self._recipe, train, val, ood_loader_dict["val"], grid=self.args_dict, **options).best
            bound = BoundDetector(net, best, self._layers)
        else:
            bound = BoundDetector(net, self._recipe, self._layers)
            bound.fit(train, val, False, self._seed, True)
        self._bound, self._net = bound, net

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the predicted classes and the scores of a batch, which are higher for ID images."""
        if self._bound is None:
            raise NotFittedError("this postprocessor is not fitted: call setup first")
        if net is not self._net:  # the Evaluator may have wrapped it
            self._bound, self._net = BoundDetector(net, self._bound.detector, self._layers), net
        logits, scores = self._bound(data)
        if logits is None:
            raise MissingInputError("OpenOOD needs predictions, but the network has no head")
        return logits.argmax(1), scores

    def inference(self, net: nn.Module, data_loader: Iterable[Any], progress: bool = True) -> tuple[np.ndarray, ...]:
        """Returns the predictions, scores and labels of a loader. Unlike OpenOOD's method, it runs on any device."""
        batches = progress_bar("Scoring", "batch", progress, data_loader)
        results = [(*self.postprocess(net, batch["data"]), batch["label"]) for batch in batches]
        return tuple(torch.cat(column).cpu().numpy() for column in zip(*results, strict=True))

    def get_hyperparam(self) -> list[Any]:
        return [self.detector.setting(name) for name in self.args_dict]

    def set_hyperparam(self, values: Sequence[Any]) -> None:
        """Fixes the settings to these values, in the order of `args_dict`. `setup` must then run again."""
        self._recipe = self._recipe.with_settings(**dict(zip(self.args_dict, values, strict=True)))
        self._bound, self._tune = None, False
