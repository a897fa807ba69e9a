"""Tunes the process's memory allocator for running a model."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Has glibc keep up to 512 MiB that was freed, and not return it to the system after each layer.

    Getting those pages back takes about a tenth of a convolutional network's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows; larger blocks go back at once
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
