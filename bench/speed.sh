#!/usr/bin/env bash
# Prints the CPU kernels' ratios to their fastest peers, beside the floors. Other arguments go to pytest.
# With --avx2 first, every contender is held to that instruction set.
set -euo pipefail
here=$(dirname "$0")
if [ "${1-}" = --avx2 ]; then
  shift
  TORCHINDUCTOR_CACHE_DIR=$(mktemp -d)
  trap 'rm -rf "$TORCHINDUCTOR_CACHE_DIR"' EXIT
  export TORCHINDUCTOR_CACHE_DIR TRAJKERN_BACKEND=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
    ONEDNN_MAX_CPU_ISA=AVX2 OPENBLAS_CORETYPE=Haswell FAISS_SIMD_LEVEL=AVX2
fi
pytest -q -p no:benchmark "$here"/test_{cpu,build,knn_cliffs,mahalanobis_cliffs}.py "$@"
