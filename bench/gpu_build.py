"""Builds the extensions in place for this machine's GPU, unless the same sources were last built in the same way."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
STAMP = ROOT / "build" / "on_gpu.sha256"


def digest(architecture: str) -> str:
    """It goes by content, since a copy to another machine need not keep the files' times."""
    total = hashlib.sha256(f"{architecture} {sys.version} {os.environ.get('CMAKE_ARGS')}".encode())
    for pattern in ("csrc/**/*.*", "CMakeLists.txt", "setup.py", "trajkern/ops/*.so"):
        for path in sorted(ROOT.glob(pattern)):
            total.update(path.name.encode() + path.read_bytes())
    return total.hexdigest()


def main() -> None:
    architecture = "{}.{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else ""
    if not STAMP.exists() or STAMP.read_text() != digest(architecture):
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        if subprocess.run(command, cwd=ROOT, env=os.environ | {"TORCH_CUDA_ARCH_LIST": architecture}).returncode:
            sys.exit("The build failed.")
        if not any(ROOT.glob("trajkern/ops/_cuda.*.so")):
            sys.exit("No CUDA kernels were built: they need nvcc 11.8 or newer, and compute capability 7.5 or newer.")
        STAMP.write_text(digest(architecture))
    from trajkern.ops import _cuda

    print("Built the CUDA kernels for", _cuda.ARCHITECTURES)
    if not architecture:
        sys.exit("torch sees no GPU, so nothing was tested or timed. --rehearse runs on the emulator.")


if __name__ == "__main__":
    main()
