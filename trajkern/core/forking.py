"""What lets a forked child go on scoring."""

import ctypes
import os
import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

_OMP_PAUSE_SOFT = 1


def fork_safe_lock() -> AbstractContextManager[bool]:
    """A fork waits for it, since a thread that held it would not be in the child. Make an inner lock first."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def torchs_openmp(name: str) -> Any:
    """A function of torch's own runtime, or None: a lookup in its extension also searches what that has loaded."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def _make_openmp_fork_safe() -> None:
    """In a child, GNU OpenMP waits for ever on threads that stayed in the parent, and so would any model."""
    if pause := torchs_openmp("omp_pause_resource_all"):
        # Both sides then start new threads when they need them.
        os.register_at_fork(before=lambda: torch.get_num_threads() > 1 and pause(_OMP_PAUSE_SOFT))
    elif torchs_openmp("GOMP_parallel"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


_make_openmp_fork_safe()
