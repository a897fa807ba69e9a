"""Gives torch two CUDA devices on a machine that has none, with trajkern's kernels running on the host emulator.

    pytest --stand-in -m gpu
    PYTHONPATH=tests python -m stand_in script.py ARGUMENT ...
    PYTHONPATH=tests python -m stand_in -m module ARGUMENT ...

Each builds the emulator in build/emulator or brings it up to date, unless `--emulator FOLDER` names a build. From
Python, call `install(build_emulator())` before anything imports `trajkern.ops.cuda`.

A tensor on `cuda:0` or `cuda:1` is a CPU tensor whose storage is marked with that device. Like torch, the stand-in
refuses to mix devices, notices when the host would wait for a GPU, and captures and replays graphs. It also refuses a
kernel launch that is given host memory, or a stream other than the current one.

It cannot show:
- speed, or the rounding and nondeterminism of cuBLAS, cuDNN and TF32, because torch's CPU kernels do the arithmetic;
- an operator or a dtype that torch has on the CPU but not on CUDA;
- a race between streams, or memory that the allocator reuses too early, because all work is done when it is queued;
- a host wait inside one of torch's CUDA kernels that `waits.py` does not know of;
- that one of torch's operators takes several launches, as a product that cuBLAS splits does;
- whether the driver can capture a launch. Work also runs while it is captured, which on a GPU it does not;
- `torch.compile`, `torch.export`, a default device, or a device's copies inside the backward pass.

A child process does not inherit it.
"""

from stand_in.emulator import build_emulator
from stand_in.launchers import Launch, launches
from stand_in.memory import recorded_streams
from stand_in.operators import launching_operators
from stand_in.runtime import install, is_installed, shrink_thresholds
from stand_in.waits import host_waits

__all__ = [
    "Launch",
    "build_emulator",
    "host_waits",
    "install",
    "is_installed",
    "launches",
    "launching_operators",
    "recorded_streams",
    "shrink_thresholds",
]
