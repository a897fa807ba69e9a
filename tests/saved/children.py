"""Runs part of a test in a forked child, which may be killed, or held to a limit."""

import multiprocessing
import re
import resource
import sys
from pathlib import Path

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, resource limits and /proc")


def in_a_child(work):
    """Its exit code: what `work` returns, 1 if it raises, or minus a signal's number."""
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(work()))
    child.start()
    child.join(120)
    if child.is_alive():
        child.kill()
        pytest.fail("the child hung")
    return child.exitcode


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cap(*, megabytes, seconds):
    """On further memory, and on processor time, which a busy machine does not stretch."""
    resource.setrlimit(resource.RLIMIT_DATA, 2 * (status_bytes("VmData") + (megabytes << 20),))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
