"""Opens the images of a study, and divides them into hashed splits for fitting, validation and testing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image, features

from trajkern.core.errors import hint
from trajkern.core.labels import sorted_labels
from trajkern.core.sampling import split_by_label
from trajkern.core.seeds import SeedStream
from trajkern.core.version import __version__
from trajkern.data import ImageScale, ImageSet, choose_scale, open_images
from trajkern.data.external import from_dataset, open_huggingface, open_imglist, open_torchvision
from trajkern.data.files import check_listed, composed, match_spelling
from trajkern.data.masks import mask_paths
from trajkern.data.scale import EIGHT_BITS
from trajkern.data.synthetic import UNIT_TESTS, unit_test_image
from trajkern.detectors.framework.fitting import MAX_VAL_ROWS, VAL_SHARE
from trajkern.study.config.code_keys import code_key, model_code_key
from trajkern.study.config.digests import digest, file_hash, image_digests
from trajkern.study.config.presets import data_advice
from trajkern.study.config.problems import Problems
from trajkern.study.config.spec import DataSpec, OodSpec, Study

_CODECS = ("jpg", "jpg_2000", "libtiff", "webp", "littlecms2")
_DECODERS = ("tifffile", "netpbmfile", "pyvips-binary", "imagecodecs", "pillow-heif", "pylibjpeg-openjpeg")
_SYNTHETIC_SOURCES = 400
_LONGEST_SOURCE_SIDE = 1024
"""The ID images behind synthetic ones stay in memory, where a phone's photographs would take 20 GB unshrunk."""


@dataclass(frozen=True, eq=False)
class Split:
    """Holds a named set of images, with the hash of each. Only an OOD test set has a category or masks."""

    name: str
    images: ImageSet
    digests: np.ndarray
    category: str = ""
    masks: list[Path] | None = None
    whole: "Split | None" = None
    """This is the set that it was taken from, if the seed chose its images. The model runs on that, for all seeds."""
    rows: Sequence[int] = ()
    """These are its positions in `whole`, in ascending order."""

    @cached_property
    def hash(self) -> str:
        """Returns a hash of the images in their order, and of their labels, any masks and any scale."""
        masks = [file_hash(mask).hex() for mask in self.masks or ()]
        scale = [] if self.images.scale in (None, EIGHT_BITS) else [repr(self.images.scale)]
        return digest(self.digests, self.images.labels, *masks, *scale)

    @cached_property
    def decoder(self) -> str:
        """Returns a hash of the code that gives the pixels, and of the scale that is applied to them."""
        scale = digest(repr(self.images.scale), model_code_key(ImageScale))
        if isinstance(self.images.keys[0], Path):
            codecs = {name: features.version(name) for name in _CODECS if name in (*features.codecs, *features.modules)}
            return digest(code_key(self.images.read, inside=("trajkern.",)), codecs, _versions(), scale)
        if self.images.recipe:
            return code_key(unit_test_image, inside=("trajkern.",))
        return "" if self.images.scale in (None, EIGHT_BITS) else scale  # `digests` are of the pixels themselves

    def take(self, rows: Sequence[int], name: str) -> "Split":
        return Split(name, self.images.take(rows), self.digests[rows], whole=self, rows=rows)


@dataclass(frozen=True)
class Splits:
    """Holds all the data of a study. `ood_val` is None if the detectors are not tuned."""

    train: Split
    val: Split
    test: Split
    ood_val: Split | None
    ood: list[Split]

    @property
    def fitted_on(self) -> list[Split]:
        """Returns the splits that fitting and tuning see, with ID train first."""
        return [self.train, self.val, *([self.ood_val] if self.ood_val else [])]

    @property
    def all(self) -> list[Split]:
        return [*self.fitted_on, self.test, *self.ood]

    @property
    def extracted(self) -> list[Split]:
        """Returns the sets that the model's ordinary pass runs on."""
        return list(dict.fromkeys(split.whole or split for split in self.all))

    @cached_property
    def id_hash(self) -> str:
        """Returns a hash of all the data that a result depends on, except its OOD test set."""
        return digest([split.hash for split in (*self.fitted_on, self.test)])


def open_images_of(
    study: Study, folder: Path, problems: Problems, of_other_seed: dict[str, ImageSet] | None = None
) -> dict[str, ImageSet]:
    """Returns each set of images by its place in the file. One that cannot be opened is added to `problems` instead.

    Only synthetic images depend on the seed, so any others are taken from `of_other_seed`.
    """
    specs = {"id train": study.id.train, "id val": study.id.val, "id test": study.id.test, "ood_val": study.ood_val}
    specs |= {f"ood {each.name}": each for each in study.ood}
    opened = dict(of_other_seed or {})
    for place, spec in specs.items():
        # Synthetic images take sizes and pixels from ID images, and those for tuning must not see the test set's.
        origin = "id train" if place == "ood_val" else "id test"
        if spec is None or (spec.synthetic is not None and place.startswith("ood") and origin not in opened):
            continue
        if spec.synthetic is None and place in opened:
            continue
        with problems.at(place):
            if spec.synthetic is None:
                images = _opened(spec, folder, is_ood=place.startswith("ood"))
            elif place.startswith("ood"):
                images = _synthetic(spec.unit_tests, spec.count, opened[origin], study.seed + (place == "ood_val"))
            else:
                raise ValueError("synthetic images can only be OOD")
            opened[place] = _sampled(_filtered(images, spec), spec.limit)
            if place == "id train":
                opened[place] = replace(opened[place], scale=choose_scale(opened[place], study.image_scale))
            elif spec.synthetic is None and "id train" in opened:
                opened[place] = replace(opened[place], scale=opened["id train"].scale)
            _masks_of(spec, opened[place])
    if preset := study.openood.root if study.openood else study.mvtec:
        root = folder / preset.expanduser()
        files = {place: spec and (spec.imglist if study.openood else spec.path) for place, spec in specs.items()}
        places = [place for place, file in files.items() if file and file.is_relative_to(root)]
        problems.advise(places, data_advice(study.openood.benchmark if study.openood else None, root))
    return opened


def hashed_splits(
    study: Study, opened: dict[str, ImageSet], cache: Path, progress: bool, hashed: dict[str, Split] | None = None
) -> Splits:
    """Hashes the opened images, and holds ID val out of ID train if the study gives none.

    `hashed` keeps the sets that no seed changes, from one call to the next.
    """
    known = {} if hashed is None else hashed

    def split(place: str, name: str, spec: OodSpec | None = None) -> Split:
        if place not in known or opened[place].recipe:
            labels = opened[place].labels if place.startswith("id") else None
            images = replace(opened[place], labels=labels and match_spelling(labels, opened["id train"].labels or ()))
            digests, masks = image_digests(images, cache, progress), _masks_of(spec, images)
            known[place] = Split(name, images, digests, spec.category if spec else "", masks)
        return known[place]

    train = split("id train", "ID train")
    if "id val" in opened:
        val = split("id val", "ID val")
    else:
        size = min(MAX_VAL_ROWS, round(VAL_SHARE * len(train.images)))
        kept, held = _stratified(train.images, size, study.seed)
        train, val = train.take(kept, "ID train"), train.take(held, "ID val")
    ood_val = split("ood_val", "OOD val") if study.tune and "ood_val" in opened else None
    ood = [split(f"ood {each.name}", each.name, each) for each in study.ood]
    return Splits(train, val, split("id test", "ID test"), ood_val, ood)


def _versions() -> dict[str, str]:
    """Returns the version of each decoder that is installed, since a file may be unreadable without one."""
    versions = {}
    for name in _DECODERS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _masks_of(spec: DataSpec | None, images: ImageSet) -> list[Path] | None:
    return mask_paths(images.keys, spec.masks) if isinstance(spec, OodSpec) and spec.masks else None


def _opened(spec: DataSpec, folder: Path, is_ood: bool) -> ImageSet:
    if spec.path:
        images = open_images(spec.path, allow_loose=is_ood)
        check_listed([key for key in images.keys if isinstance(key, Path)], spec.path)  # for dangling links
        return images
    if spec.imglist and spec.root:
        return open_imglist(spec.imglist, spec.root)
    if spec.torchvision and spec.root:
        return open_torchvision(spec.torchvision, spec.root, spec.options)
    if spec.huggingface and spec.split:
        name = str(local) if (local := folder / spec.huggingface).is_dir() else spec.huggingface
        return open_huggingface(name, spec.split, spec.image, spec.label, spec.options)
    return spec.dataset if isinstance(spec.dataset, ImageSet) else from_dataset(spec.dataset)


def _synthetic(tests: Sequence[str], count: int, id_images: ImageSet, seed: int) -> ImageSet:
    if unknown := [name for name in tests if name not in UNIT_TESTS]:
        raise ValueError(f"there is no unit test {unknown[0]!r}; {hint(unknown[0], UNIT_TESTS)}")
    sample = _sampled(id_images, _SYNTHETIC_SOURCES)
    scale = id_images.scale or EIGHT_BITS
    sources = [_shrunk(scale.picture(image)) for key in sample.keys if (image := sample.read_or_none(key)) is not None]
    keys = [(name, index) for name in tests for index in range(count)]
    recipe = digest(__version__, seed, [digest(np.asarray(image)) for image in sources])
    return ImageSet(keys, lambda key: unit_test_image(key[0], key[1], sources, seed), [key[0] for key in keys], recipe)


def _shrunk(image: Image.Image) -> Image.Image:
    scale = _LONGEST_SOURCE_SIDE / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height)) if scale < 1 else image


def _filtered(images: ImageSet, spec: DataSpec) -> ImageSet:
    """Keeps the images of the classes that `spec` asks for."""
    if spec.classes is not None or spec.exclude:
        labels = [composed(str(label)) for label in images.labels or ()]
        wanted = set(labels) if spec.classes is None else {composed(str(name)) for name in spec.classes}
        unwanted = {composed(str(name)) for name in spec.exclude}
        if unknown := sorted_labels((wanted | unwanted) - set(labels)):
            advice = hint(unknown[0], set(labels)) if labels else "this set has no labels"
            raise ValueError(f"there is no class {unknown[0]!r}; {advice}")
        wanted -= unwanted
        images = images.take([row for row, label in enumerate(labels) if label in wanted])
    if not len(images):
        raise ValueError("there are no images")
    return images


def _sampled(images: ImageSet, limit: int | None) -> ImageSet:
    """Returns a stratified sample. It ignores the study's seed, so that every seed is tested on the same images."""
    if limit is None or limit >= len(images):
        return images
    kept = _stratified(images, len(images) - limit, 0)[0]  # longer if there are more classes than that
    return images.take(sorted(np.random.default_rng(0).permutation(kept)[:limit].tolist()))


def _stratified(images: ImageSet, size: int, seed: int) -> tuple[list[int], list[int]]:
    """Returns the rows that are kept, and up to `size` rows that are held out evenly from the classes."""
    return split_by_label(images.labels or [0] * len(images), size, (seed, SeedStream.STUDY_SPLIT))
