#!/usr/bin/env bash
# Builds, tests, sanitises and times the CUDA kernels on this machine's GPU, with no download.
# Usage: bench/on_gpu.sh [FOLDER], where the logs and table.md go. Every step runs, and any failure fails the whole.
set -euo pipefail
results=$(realpath -m "${1:-gpu-results}")
mkdir -p "$results"
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 TRAJKERN_BACKEND=cuda
python=${PYTHON:-python3}

architecture=$("$python" -c "import torch
print('%d.%d' % torch.cuda.get_device_capability() if torch.cuda.is_available() else '')")
TORCH_CUDA_ARCH_LIST=$architecture "$python" setup.py -q build_ext --inplace >"$results/build.log" 2>&1 ||
  { cat "$results/build.log"; exit 1; }
"$python" -c "from trajkern.ops import _cuda; print('Built the CUDA kernels for', _cuda.ARCHITECTURES)"
if [ -z "$architecture" ]; then
  echo "torch sees no GPU, so nothing was tested or timed." >&2
  exit 1
fi
"$python" -m trajkern info

status=0
step() {
  local log=$results/$1.log start=$SECONDS
  if "${@:2}" >"$log" 2>&1; then echo "$1: passed in $((SECONDS - start)) s"; else
    echo "$1: FAILED, see $log"
    tail -n 20 "$log"
    status=1
  fi
}
pytest=("$python" -m pytest -q --backend cuda)

step tests "${pytest[@]}" -m "" tests/ops/test_{*_op,cuda_*,bad_input}.py tests/scorer/test_on_gpu.py
for tool in memcheck racecheck synccheck; do
  # Without torch's cache each tensor is its own allocation, so that an overrun shows.
  step "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=trajkern "${pytest[@]}" tests/ops/test_cuda_paths.py -k "tile_shape or in_stages or than_fit or check_passes"
done
step benchmarks "$python" -m pytest -q bench/test_gpu.py --table "$results/table.md"
cat "$results/table.md"
exit $status
