"""Runs a script or a module on the stand-in, as `python` would run it."""

import argparse
import runpy
import sys
from pathlib import Path

from stand_in import build_emulator, install, shrink_thresholds


def main() -> None:
    parser = argparse.ArgumentParser("python -m stand_in", description=__doc__)
    parser.add_argument("--emulator", type=Path, help="the folder of an emulated build (default: build one)")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, not a script")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    install(options.emulator or build_emulator())
    shrink_thresholds()
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(options.program).resolve().parent))
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
