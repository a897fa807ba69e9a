"""Finds the limits on this process's memory."""

import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def limits() -> dict[str, int]:
    """Returns each limit in bytes, by a description that has its size. The machine's memory comes first."""
    import psutil  # only a program that loads a file pays for the import

    found = {"this machine's {}": psutil.virtual_memory().total}
    if sys.platform == "linux":
        for name in _CONTAINER_FILES:
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                found["this container's {}"] = int(Path(name).read_bytes())
        for flag, kind in (("-v", psutil.RLIMIT_AS), ("-d", psutil.RLIMIT_DATA)):
            found[f"this process's {{}} (ulimit {flag})"] = psutil.Process().rlimit(kind)[0]
    return {text.format(gigabytes(size)): size for text, size in found.items() if size >= 0}


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
