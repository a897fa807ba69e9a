"""Builds a published model with random weights, so that a dry run can tell its costs without a download."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from trajkern.core.optional import import_optional
from trajkern.study.config.detectors import StudyDetector
from trajkern.study.config.models import StudyModel, check_model
from trajkern.study.config.spec import ModelSpec, PreprocessSpec, Study
from trajkern.study.config.splits import Splits
from trajkern.study.config.support import Support, check_support


def untrained_models(
    specs: Sequence[ModelSpec], study: Study, detectors: Sequence[StudyDetector], splits: Splits, cache: Path
) -> dict[StudyModel, Support]:
    """Returns a model in place of each of `specs` that can be built. Those of one architecture are tried once."""
    tried: dict[str, tuple[StudyModel, Support]] = {}
    models = {}
    for spec in specs:
        source = (spec.source or "").removeprefix("timm/")
        with suppress(Exception):  # its costs are then shown as unknown, and the run will say what is wrong
            classes, size = _published_sizes(source)
            key = repr((source.partition(".")[0], classes, size, spec.preprocess, spec.layers, spec.fit_head))
            if key not in tried:
                built = {"source": None, "factory": _build, "arguments": {"source": source}}
                stand_in = spec.model_copy(
                    update=built | {"preprocess": spec.preprocess or PreprocessSpec.model_validate({"resize": size})}
                )
                model = check_model(stand_in, study, Path(), cache / "models", dry=True)
                tried[key] = model, check_support(model, detectors, splits)
            models[replace(tried[key][0], spec=spec)] = tried[key][1]
    return models


def _is_timms(source: str) -> bool:
    return not source.startswith("torchvision/") and import_optional("timm").is_model(source.partition(".")[0])


def _published_sizes(source: str) -> tuple[int, int]:
    """Returns the number of classes and the side of the input."""
    if _is_timms(source):
        config = import_optional("timm").models.get_pretrained_cfg(source)
        return config.num_classes, config.input_size[-1]
    return 1000, 224


def _build(source: str) -> nn.Module:
    if _is_timms(source):
        return import_optional("timm").create_model(source)
    return import_optional("torchvision").models.get_model(source.removeprefix("torchvision/").partition(".")[0])
