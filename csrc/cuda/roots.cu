// The signed square roots of every block's state, at unit length and folded, in one launch.
#include "cuda/collectives.cuh"
#include "cuda/launch.cuh"

namespace trajkern::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRowBlocks = 1 << 16;

// A block takes one state of one row at a time.
__global__ void __launch_bounds__(kThreads)
    roots_kernel(const __grid_constant__ RootStates states, int64_t batch, float* path, int64_t path_width) {
  const RootState& state = states.each[blockIdx.y];
  for (int64_t row = blockIdx.x; row < batch; row += gridDim.x) {
    const float* values = state.values + row * state.pitch;
    double total = 0;  // in float32 it could overflow
    for (int i = threadIdx.x; i < state.columns; i += kThreads) total += fabsf(values[i]);
    total = block_reduce(total, Sum{});
    const float scale = !(total < kInfinity) ? kNan : total > 0 ? static_cast<float>(1 / sqrt(total)) : 0;
    for (int column = threadIdx.x; column < state.kept; column += kThreads) {
      float sum = 0;
      for (int64_t i = column; i < state.columns; i += state.kept) sum += copysignf(sqrtf(fabsf(values[i])), values[i]);
      path[row * path_width + state.first_column + column] = sum * scale;
    }
  }
}

}  // namespace

void fold_roots(int device, const RootState* states, int count, int64_t batch, float* path, int64_t path_width,
                Stream stream) {
  if (batch == 0) return;
  DeviceGuard guard(device);
  for (int first = 0; first < count; first += kMaxRootStates) {
    RootStates some{};
    const int taken = lesser(count - first, kMaxRootStates);
    for (int i = 0; i < taken; ++i) some.each[i] = states[first + i];
    launch(roots_kernel, {dim3(lesser<int64_t>(batch, kMaxRowBlocks), taken), kThreads, kReduceBytes, stream}, some,
           batch, path, path_width);
  }
}

}  // namespace trajkern::cuda
