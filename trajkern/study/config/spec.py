"""Declares and validates the keys of a study file. docs/reference/study.md says what each one means."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from trajkern.core.errors import StudyError, hint
from trajkern.data.synthetic import UNIT_TESTS
from trajkern.study.config.presets import PAPER_DETECTORS, Benchmark, mvtec_sets, openood_sets
from trajkern.study.config.toml import BACKSLASH_ADVICE, read_toml

Category = Literal["near", "far", "extreme", "synthetic"]
CATEGORIES: tuple[str, ...] = get_args(Category)

# These are far above any real study: past them, a typing mistake would take all the memory, or weeks.
MAX_LISTED = 1_000
MAX_GRID_POINTS = 10_000
MAX_SYNTHETIC_IMAGES = 2_000_000
MAX_RESIZE = 4_096
MAX_BOOTSTRAP = 100_000
MAX_SEEDS = 100

_SOURCES = ("path", "imglist", "torchvision", "huggingface", "synthetic", "dataset")
_MOST_KEYS_NAMED = 10


def _without_escapes(text: str) -> str:
    r"""Refuses text in which TOML has read a backslash as an escape: "data\train" holds a tab."""
    if re.search(r"[\b\t\n\f\r]", text):
        raise ValueError(f"a backslash in {text!r} was read as an escape: {BACKSLASH_ADVICE}")
    return text


def _resolved_path(path: Path, info: ValidationInfo) -> Path:
    """Returns `path` joined to the folder of the study file."""
    located = Path((info.context or {})["folder"], path.expanduser())
    if not os.path.exists(located) and "\\" in _without_escapes(path.as_posix()):
        raise ValueError(f"{path} does not exist, as a backslash separates folders only on Windows: write /")
    return located


UnescapedText = Annotated[str, AfterValidator(_without_escapes)]
StudyPath = Annotated[Path, AfterValidator(_resolved_path)]
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class _Table(BaseModel):
    """Describes a table of the study file. It refuses unknown keys, and suggests the nearest known one."""

    model_config = ConfigDict(frozen=True)

    shorthand: ClassVar[str | None] = None
    """A bare string in place of the table is taken as the value of this key."""

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: Any) -> Any:
        if isinstance(given, str | Path) and cls.shorthand:
            return {cls.shorthand: str(given)}
        if not isinstance(given, Mapping):
            raise ValueError(f"this must be a table, not {given!r}")
        unknown = [] if cls.model_config.get("extra") else [key for key in given if key not in cls.model_fields]
        if unknown:
            named = unknown[:_MOST_KEYS_NAMED]
            raise ValueError("; ".join(f"unknown key {key!r}, {hint(key, cls.model_fields)}" for key in named))
        return given

    def _check_one_of(self, keys: tuple[str, ...]) -> None:
        if len(given := [key for key in keys if getattr(self, key) is not None]) != 1:
            raise ValueError(f"give one of {', '.join(keys)}" + bool(given) * f", not {' and '.join(given)}")


class DataSpec(_Table):
    """Says where a set of images comes from, and which of them to keep."""

    shorthand = "path"

    path: StudyPath | None = None
    imglist: StudyPath | None = None
    torchvision: str | None = None
    huggingface: UnescapedText | None = None
    synthetic: str | list[str] | None = None
    dataset: Any = None

    root: StudyPath | None = None
    split: str | None = None
    image: str | None = None
    label: str | None = None
    options: dict[str, Any] = {}
    count: Count = 400

    classes: list[int | str] | None = None
    exclude: list[int | str] = []
    limit: Count | None = None

    @model_validator(mode="after")
    def _one_source(self) -> "DataSpec":
        self._check_one_of(_SOURCES)
        for source, needed in (("imglist", "root"), ("torchvision", "root"), ("huggingface", "split")):
            if getattr(self, source) and not getattr(self, needed):
                raise ValueError(f"{source} needs {needed}")
        readers = {
            "root": ("imglist", "torchvision"),
            "options": ("torchvision", "huggingface"),
            "count": ("synthetic",),
            **dict.fromkeys(("split", "image", "label"), ("huggingface",)),
        }
        for key in readers.keys() & self.model_fields_set:
            if not any(getattr(self, source) for source in readers[key]):
                raise ValueError(f"{key} goes only with {' or '.join(readers[key])}")
        return self

    @property
    def unit_tests(self) -> Sequence[str]:
        """Returns the names of the kinds of synthetic image that it asks for."""
        names = [self.synthetic] if isinstance(self.synthetic, str) else self.synthetic or []
        return UNIT_TESTS if names == ["all"] else names


class OodSpec(DataSpec):
    name: Name
    category: Category
    masks: StudyPath | None = None

    @model_validator(mode="after")
    def _masks_have_files(self) -> "OodSpec":
        if self.masks and not (self.path and self.path.suffix.lower() != ".npz"):
            raise ValueError("masks are paired with images by name, so they need a path to image files")
        return self


class IdSpec(_Table):
    train: DataSpec
    val: DataSpec | None = None
    test: DataSpec


class PreprocessSpec(_Table):
    resize: Count = Field(le=MAX_RESIZE)
    crop: Count | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Annotated[float, Field(gt=0)], ...] = Field((0.229, 0.224, 0.225), min_length=3, max_length=3)

    @model_validator(mode="after")
    def _crop_fits(self) -> "PreprocessSpec":
        if (self.crop or 0) > self.resize:
            raise ValueError(f"crop = {self.crop} is larger than resize = {self.resize}")
        return self


class ModelSpec(_Table):
    """Says how to load a model and preprocess its images."""

    shorthand = "source"

    name: Name | None = None
    category: str = ""
    source: UnescapedText | None = None
    architecture: str | None = None
    factory: UnescapedText | Callable[..., Any] | None = None
    arguments: dict[str, Any] = {}
    weights: StudyPath | None = None
    ema: bool | None = None
    preprocess: PreprocessSpec | Callable[..., Any] | None = None
    layers: list[str] | None = None
    fit_head: bool | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> "ModelSpec":
        self._check_one_of(("source", "architecture", "factory"))
        if self.architecture and not self.weights:
            raise ValueError("architecture needs weights, a file")
        if self.source and self.weights:
            raise ValueError("weights go with architecture or factory, not with source")
        if self.arguments and self.source:
            raise ValueError("arguments go only with factory or architecture")
        if self.ema is not None and not self.weights:
            raise ValueError("ema goes only with weights")
        return self

    @property
    def title(self) -> str:
        """Returns the model's name in the results."""
        made_by = getattr(self.factory, "__name__", self.factory)
        return self.name or self.source or (self.weights.stem if self.weights else str(made_by))


class DetectorSpec(_Table):
    """Names a detector, a group of them, or a user's code. Any key that is not declared here is a setting."""

    model_config = ConfigDict(frozen=True, extra="allow")
    shorthand = "name"

    name: UnescapedText = ""
    factory: UnescapedText | Callable[..., Any] | None = None
    label: Name | None = None
    grid: dict[str, list[Any]] | None = None

    @model_validator(mode="after")
    def _is_named(self) -> "DetectorSpec":
        if not (self.name or self.factory):
            raise ValueError("give a detector's name, or a factory")
        return self

    @model_validator(mode="after")
    def _grid_is_bounded(self) -> "DetectorSpec":
        if math.prod(map(len, (self.grid or {}).values())) > MAX_GRID_POINTS:
            raise ValueError(f"the grid of {self.name or self.factory} is over the limit of {MAX_GRID_POINTS:,} points")
        return self


class OpenOodSpec(_Table):
    benchmark: Benchmark
    root: Path


class Study(_Table):
    """Holds the whole of a study file, after validation."""

    name: str = "OOD study"
    id: IdSpec
    ood: list[OodSpec] = Field(min_length=1, max_length=MAX_LISTED)
    ood_val: DataSpec | None = None
    model: list[ModelSpec] = Field(min_length=1, max_length=MAX_LISTED)
    detectors: list[DetectorSpec] | None = Field(None, min_length=1, max_length=MAX_LISTED)
    """None stands for "all"."""
    openood: OpenOodSpec | None = None
    mvtec: Path | None = None
    preprocess: PreprocessSpec | None = None
    image_scale: tuple[float, float] | None = None
    """These are the levels that are black and white. By default they are chosen from ID train."""
    baseline: str | None = None
    tune: bool = True
    precision: Literal["float32", "bfloat16"] = "float32"
    bootstrap: int = Field(500, ge=0, le=MAX_BOOTSTRAP)
    seed: Seed = 0
    seeds: list[Seed] | None = Field(None, min_length=1, max_length=MAX_SEEDS)

    def for_each_seed(self) -> list["Study"]:
        """Returns a study for each of `seeds`, with that one as its `seed`."""
        return [self.model_copy(update={"seed": seed}) for seed in self.seeds or [self.seed]]

    @property
    def keeps_whole_images(self) -> bool:
        """Returns whether images are stretched and not cropped, since a defect may lie at an edge."""
        return any(each.masks for each in self.ood) or any(each.name == "patches" for each in self.detectors or ())

    @model_validator(mode="after")
    def _distinct_names(self) -> "Study":
        models = [model.title for model in self.model]
        for kind, names in {"models": models, "OOD sets": [each.name for each in self.ood]}.items():
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"two {kind} are called {twice[0]!r}: give each its own name")
        if self.baseline is not None and self.baseline not in models:
            raise ValueError(f"the baseline {self.baseline!r} is not one of the models; {hint(self.baseline, models)}")
        return self

    @model_validator(mode="after")
    def _distinct_seeds(self) -> "Study":
        if self.seeds and "seed" in self.model_fields_set:
            raise ValueError("give seed or seeds, not both")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"a seed is listed twice in {self.seeds}, which would understate the deviation")
        return self

    @model_validator(mode="after")
    def _synthetic_is_bounded(self) -> "Study":
        if sum(each.count * len(each.unit_tests) for each in (*self.ood, self.ood_val) if each) > MAX_SYNTHETIC_IMAGES:
            raise ValueError(f"the synthetic sets are over the limit of {MAX_SYNTHETIC_IMAGES:,} images: lower count")
        return self


def read_study(source: str | Path | Mapping[str, Any]) -> tuple[Study, Path]:
    """Returns the study in a TOML file or a dict, and the folder that its paths are relative to."""
    if isinstance(source, Mapping):
        given, folder = dict(source), Path()
    else:
        given, folder = read_toml(Path(source)), Path(source).parent
    try:
        return Study.model_validate(_with_presets(given, folder), context={"folder": folder}), folder
    except ValidationError as error:
        raise StudyError([problem for each in error.errors() if (problem := _message(each))]) from None


def _with_presets(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Replaces the presets by what they stand for. The file's own keys win, and its OOD sets are added."""
    for key in ("detectors", "model", "ood"):
        if isinstance(given.get(key), str | Mapping):
            given[key] = [given[key]]
    if isinstance(detectors := given.get("detectors"), list):
        detectors = [{"factory": each} if callable(each) else each for each in detectors]
        given["detectors"] = [name for each in detectors for name in (PAPER_DETECTORS if each == "paper" else [each])]
    if "openood" not in given and "mvtec" not in given:
        return given
    sets = _preset_sets(given, folder)
    if isinstance(given.get("id"), Mapping):
        given["id"] = sets["id"] | given["id"]
    if isinstance(given.get("ood"), list):
        given["ood"] = sets["ood"] + given["ood"]
    return sets | given


def _preset_sets(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "mvtec" in given:
        if "openood" in given or not isinstance(given["mvtec"], str | Path):
            raise StudyError(["mvtec: this must be a folder's path, and does not go with openood"])
        try:
            return mvtec_sets(Path(given["mvtec"]), folder)
        except ValueError as error:
            raise StudyError([f"mvtec: {error}"]) from None
    try:
        preset = OpenOodSpec.model_validate(given["openood"])
    except ValidationError as error:
        raise StudyError([f"openood: {_message(each)}" for each in error.errors()]) from None
    return openood_sets(preset.benchmark, preset.root)


def _message(error: Any) -> str:
    """Rewords one of pydantic's errors for the author of the file. It returns "" for one that does not apply."""
    if error["type"] == "callable_type":  # the other side of a union, which a file cannot mean
        return ""
    steps = [
        step + 1 if isinstance(step, int) else step for step in error["loc"] if not re.search(r"\[|Spec$", str(step))
    ]
    text = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing" and steps:
        text = f"the key {steps.pop()!r} is missing"
        text += ': give "near", "far", "extreme" or "synthetic"' * (error["loc"][-1] == "category")
    if error["type"] == "literal_error":
        close = hint(error["input"], error["ctx"]["expected"].split("'")[1::2], "")
        text += f", not {error['input']!r}" + (close and f"; {close}")
    return f"{' '.join(map(str, steps))}: {text}" if steps else text
