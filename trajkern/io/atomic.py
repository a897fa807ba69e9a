"""Replaces a file whole, or not at all."""

import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

FilePath = str | os.PathLike[str]

_PREFIX = ".trajkern-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_IN_USE = (5, 32)  # Windows' codes for a denied access and for a sharing violation
_NO_LOCK = (OSError, NotImplementedError)  # it is taken, or the file system has none


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` only if the block ends well.

    Files that are written beside the draft move out with it, and first.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():  # which the lock would create
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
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
    with draft.open("rb+") as file:  # Windows flushes only a file that is open for writing
        os.fsync(file.fileno())
    with suppress(OSError):  # there may be no earlier file, and some file systems have no modes
        shutil.copymode(target, draft)
    try:
        draft.replace(target)
    except PermissionError as error:
        if getattr(error, "winerror", None) not in _IN_USE:
            raise
        raise PermissionError(
            f"cannot replace {target}: it is read-only, or open in a program, as the file of a loaded bank of 1 GiB "
            "or more is. Close it, or choose another name"
        ) from error


@contextmanager
def _drafts_folder(target: Path) -> Iterator[Path]:
    """Yields a folder that is locked while its writer lives, so the next writer can clear away a killed one's."""
    prefix = f"{_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
    for other in {each.with_suffix("") for each in target.parent.glob(f"{prefix}*")}:
        with suppress(*_NO_LOCK), _locked(other, seconds=0):
            shutil.rmtree(other, ignore_errors=True)
    folder = target.with_name(prefix + secrets.token_hex(4))
    with ExitStack() as stack:
        stack.callback(_remove_lock, folder)
        with suppress(*_NO_LOCK):  # where there are no locks, nothing is cleared away either
            stack.enter_context(_locked(folder, seconds=1))  # first, so that even an empty folder has its lock
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(0o777 if os.name == "nt" else 0o700)  # on Windows, a draft would keep a private folder's rights
        yield folder


@contextmanager
def _locked(folder: Path, seconds: float) -> Iterator[None]:
    from filelock import FileLock  # only a program that writes pays for the import

    with FileLock(f"{folder}.lock", timeout=seconds):
        yield
        is_removed = _remove_lock(folder)  # while it is held, or it could be removed from under its next holder
    if not is_removed:  # Windows removes no open file
        _remove_lock(folder)


def _remove_lock(folder: Path) -> bool:
    with suppress(OSError):
        os.unlink(f"{folder}.lock")
        return True
    return False
