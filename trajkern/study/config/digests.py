"""Hashes images and settings by their content. The hashes name the files of the cache."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trajkern.core.progress import progress_bar
from trajkern.data import ImageSet, UnreadableImageError
from trajkern.data.levels import levels_of
from trajkern.io.atomic import replacing

_DIGEST_BYTES = 8
_SETTLED_NANOSECONDS = 2 * 10**9
"""A file that changed more recently than this could change again without its times showing it."""
_IMAGES_PER_ROUND = 4096
_BLOCK_BYTES = 2**18


def digest(*parts: Any) -> str:
    """Returns a short hash of JSON values and arrays."""

    def contents(array: Any) -> tuple[Any, ...]:
        array = np.ascontiguousarray(array)
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=contents).encode()).hexdigest()[:16]


def image_digests(images: ImageSet, cache: Path, progress: bool) -> np.ndarray:
    """Returns `content_digests`, from the cache if the images are files whose sizes and times have not changed."""
    if not isinstance(images.keys[0], Path):
        return content_digests(images, progress)
    stats = np.array([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino % 2**63) for s in map(Path.stat, images.keys)])
    saved = cache / "files" / f"{digest([str(path.absolute()) for path in images.keys], stats)}.npy"
    if saved.is_file():
        return np.load(saved)
    settled = time.time_ns() - stats[:, 2].max() > _SETTLED_NANOSECONDS
    digests = content_digests(images, progress)
    if settled and cache.is_dir():
        saved.parent.mkdir(exist_ok=True)
        with replacing(saved) as draft:
            np.save(draft, digests)
    return digests


def content_digests(images: ImageSet, progress: bool) -> np.ndarray:
    """Returns a uint64 hash of each image: of its file, of the recipe that generates it, or else of its pixels."""

    def hash_image(key: Any) -> bytes:
        if isinstance(key, Path):
            return file_hash(key)[:_DIGEST_BYTES]
        if images.recipe:
            return hashlib.sha256(repr((images.recipe, key)).encode()).digest()[:_DIGEST_BYTES]
        try:
            image = images.read(key)
        except UnreadableImageError as error:  # it is named and left out when a model meets it
            return hashlib.sha256(ascii(str(error)).encode()).digest()[:_DIGEST_BYTES]
        pixels = image if (levels := levels_of(image)) is None else levels.values
        return hashlib.sha256(str(image.size).encode() + pixels.tobytes()).digest()[:_DIGEST_BYTES]

    with ThreadPoolExecutor() as pool:
        starts = range(0, len(images), _IMAGES_PER_ROUND)
        hashes = (
            each for start in starts for each in pool.map(hash_image, images.keys[start : start + _IMAGES_PER_ROUND])
        )
        bar = progress_bar("Hashing", " images", progress, hashes)
        bar.total = len(images)
        return np.frombuffer(b"".join(bar), "<u8")


def file_hash(path: Path) -> bytes:
    """Returns a file's SHA-256. It is read in blocks, as many threads hash at once and a file may have gigabytes."""
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hashed.update(block)
    return hashed.digest()
