#!/usr/bin/env bash
# Builds, tests, sanitises and times the CUDA kernels on this machine's GPU, with no download. See --help.
exec "${PYTHON:-python3}" "$(dirname "$0")/on_gpu.py" "$@"
