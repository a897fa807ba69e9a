"""Keeps locks and OpenMP working in a forked child, so that it can go on scoring."""

import ctypes
import os
import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

_OMP_PAUSE_SOFT = 1
_CAN_FORK = hasattr(os, "register_at_fork")  # Windows cannot


def fork_safe_lock() -> AbstractContextManager[bool]:
    """Returns a re-entrant lock that `fork` waits for, since a thread that held it would not exist in the child.

    Of two locks that nest, create the inner one first.
    """
    lock = threading.RLock()
    if _CAN_FORK:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def torchs_openmp(name: str) -> Any:
    """Returns a function of the OpenMP runtime that torch has loaded, or None if it has no such function."""
    # A lookup in torch's extension also searches the libraries that it has loaded, except on Windows.
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def _make_openmp_fork_safe() -> None:
    """Stops a child from waiting for ever on GNU OpenMP's threads, which stay in the parent."""
    if pause := torchs_openmp("omp_pause_resource_all"):
        # Both sides then start new threads when they need them.
        os.register_at_fork(before=lambda: torch.get_num_threads() > 1 and pause(_OMP_PAUSE_SOFT))
    elif torchs_openmp("GOMP_parallel"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


if _CAN_FORK:
    _make_openmp_fork_safe()
