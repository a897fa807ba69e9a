"""Replaces a file whole, or not at all."""

import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

FilePath = str | os.PathLike[str]

_PREFIX = ".trajkern-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` only if the block ends well.

    Files that are written beside the draft move out with it, and first.
    """
    target = Path(path).resolve()
    try:
        with _drafts_folder(target) as folder:
            yield (draft := folder / target.name)
            for file in (*(set(folder.iterdir()) - {draft}), draft):
                _publish(file, target.with_name(file.name))
    except OSError as error:
        if error.errno not in _NO_ROOM and _PREFIX not in str(error.filename):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def _publish(draft: Path, target: Path) -> None:
    with _descriptor(draft) as file:
        os.fsync(file)
    with suppress(OSError):  # there may be no earlier file, and some file systems have no modes
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def _drafts_folder(target: Path) -> Iterator[Path]:
    """Yields a folder that is locked while its writer lives, so the next writer can clear away a killed one's."""
    prefix = f"{_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
    for other in target.parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be about to be locked
                with _descriptor(other) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(other)
    with TemporaryDirectory(prefix=prefix, dir=target.parent) as folder, _descriptor(folder) as lock:
        with suppress(OSError):  # where there are no locks, nothing is cleared away either
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(folder)


@contextmanager
def _descriptor(path: FilePath) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
