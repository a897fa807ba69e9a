"""Puts the stand-in in the place of `torch.cuda`, for the rest of the process."""

import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from stand_in import graphs, memory, streams, tensors, waits
from stand_in.emulator import load_emulator
from stand_in.launchers import watch_launchers

NAME = "Stand-in for a GPU, on the host emulator"
CAPABILITY = (8, 6)

# Optimisers and timers reach the device under these names.
_ACCELERATOR = {
    "current_device_index": streams.current_device,
    "current_stream": streams.current_stream,
    "synchronize": streams.synchronize,
}

_installed = False


def install(build: Path) -> None:
    """Gives this thread, and those started later, the stand-in devices, with the emulator that is built in `build`."""
    global _installed
    if _installed:
        return
    watch_launchers(load_emulator(build))
    vars(torch.cuda).update(_replacements())
    vars(torch.accelerator).update(_ACCELERATOR)
    torch._C._cuda_getCurrentRawStream = lambda index: streams.current_stream(index).cuda_stream
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # or a recurrent layer hands its weights to cuDNN
    torch.Generator = tensors.Generator
    torch.Tensor.record_stream = tensors.record_stream
    tensors.DeviceMode().__enter__()
    _enter_in_new_threads()
    _installed = True


def is_installed() -> bool:
    return _installed


def shrink_thresholds() -> None:
    """Lets small inputs reach every kernel, which also makes the self-checks small enough to emulate quickly."""
    from trajkern.ops.knn import cuda as knn_cuda
    from trajkern.ops.surprise import cuda as surprise_cuda

    knn_cuda.FIRST_SEGMENT = min(knn_cuda.FIRST_SEGMENT, 256)
    surprise_cuda.MAX_FUSED_ROWS = min(surprise_cuda.MAX_FUSED_ROWS, 200)


def _properties(device: Any = None) -> SimpleNamespace:
    streams.index_of(device)
    major, minor = CAPABILITY
    return SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=memory.TOTAL_BYTES, multi_processor_count=3
    )


def _replacements() -> dict[str, Any]:
    same_names = {
        streams: "current_device set_device current_stream default_stream set_stream synchronize Stream Event",
        memory: "memory_allocated max_memory_allocated reset_peak_memory_stats mem_get_info",
        waits: "set_sync_debug_mode get_sync_debug_mode",
    }
    return {name: getattr(module, name) for module, names in same_names.items() for name in names.split()} | {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "init": lambda: None,
        "empty_cache": lambda: None,
        "device_count": lambda: len(streams.DEVICES),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: (_properties(device).major, _properties(device).minor),
        "device": streams.DeviceGuard,
        "stream": streams.on_stream,
        "_sleep": streams.sleep,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "is_current_stream_capturing": graphs.is_capturing,
    }


def _enter_in_new_threads() -> None:
    """A mode holds only in the thread that entered it."""
    start = threading.Thread.start

    def start_with_mode(thread: threading.Thread) -> None:
        run = thread.run

        def run_with_mode() -> None:
            with tensors.DeviceMode():
                run()

        thread.run = run_with_mode
        start(thread)

    threading.Thread.start = start_with_mode
