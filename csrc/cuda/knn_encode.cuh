// Centres, rotates and quantises rows of the bank, or queries.
#pragma once

#include "cuda/knn_candidates.cuh"
#include "cuda/launchers.h"

namespace trajkern::cuda {

constexpr int kEncodeThreads = 256;

inline int encode_shared_bytes(int width) { return kReduceBytes + padded<int8_t>(width) * sizeof(float); }

__device__ inline void rotate(float* values, int padded_width) {
  const int size = hadamard_size(padded_width);
  const float gain = 1 / sqrtf(static_cast<float>(size));
  for (int pass = 0; pass < 2; ++pass) {
    float* part = values + pass * (padded_width - size);
    for (int i = threadIdx.x; i < size; i += kEncodeThreads) part[i] *= sign_flip<uint32_t>(pass, i) ? -gain : gain;
    __syncthreads();
    for (int stride = 1; stride < size; stride *= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kEncodeThreads) {
        const int i = 2 * pair - (pair & (stride - 1));
        const float a = part[i], b = part[i + stride];
        part[i] = a + b, part[i + stride] = a - b;
      }
      __syncthreads();
    }
  }
}

// One block a row. For queries, the last three are given, and this starts their search.
__global__ void __launch_bounds__(kEncodeThreads)
    encode_kernel(Values rows, Values centre, int width, int8_t* codes, CodeStats<float>* stats, Progress* progress,
                  unsigned* overflow_count, float at_most) {
  float* values = reinterpret_cast<float*>(shared_memory() + kReduceBytes);
  const int padded_width = padded<int8_t>(width);
  const int64_t row = blockIdx.x;
  const Values source = rows + row * width;

  int not_finite = 0;
  for (int i = threadIdx.x; i < padded_width; i += kEncodeThreads) {
    values[i] = i < width ? difference(source, centre, i) : 0;
    not_finite |= i < width && !(fabs(source[i]) < kInfinity);
  }
  const bool finite = !block_reduce(not_finite, Max{});
  rotate(values, padded_width);

  float norm2 = 0, largest = 0, error2 = 0;
  for (int i = threadIdx.x; i < padded_width; i += kEncodeThreads) {
    norm2 += values[i] * values[i];
    largest = fmaxf(largest, fabsf(values[i]));
  }
  norm2 = block_reduce(norm2, Sum{});
  const float scale = block_reduce(largest, Max{}) / 127;
  for (int i = threadIdx.x; i < padded_width; i += kEncodeThreads) {
    const float code = is_codable(norm2) ? rintf(values[i] / scale) : 0, error = values[i] - code * scale;
    codes[row * padded_width + i] = static_cast<int8_t>(code);
    error2 += error * error;
  }
  error2 = block_reduce(error2, Sum{});
  if (threadIdx.x != 0) return;
  stats[row] = code_stats(norm2, scale, error2);
  if (!progress) return;
  progress[row] = {0, finite ? at_most : kClosed, finite, false, 0, 0};
  if (row == 0) *overflow_count = 0;
}

}  // namespace trajkern::cuda
