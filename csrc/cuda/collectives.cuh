// Reductions over a warp and over a block. Every thread of the group must call them, and every one gets the result.
#pragma once

#include "common/values.h"
#include "cuda/ptx.cuh"

namespace trajkern::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// How many of the lanes in `mask` come before this one.
__device__ inline int rank_in(unsigned mask) { return __popc(mask & ((1u << lane_index()) - 1)); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Min {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return lesser(a, b);
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return greater(a, b);
  }
};

// Reduces each aligned group of `Lanes` lanes.
template <int Lanes = 32, class T, class Op>
__device__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// `block_reduce` uses this much at the start of shared memory.
constexpr int kReduceBytes = 32 * 8;

template <class T, class Op>
__device__ T block_reduce(T value, Op op) {
  T* per_warp = reinterpret_cast<T*>(shared_memory());
  value = warp_reduce(value, op);
  if (lane_index() == 0) per_warp[warp_index()] = value;
  __syncthreads();
  value = per_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = op(value, per_warp[warp]);
  __syncthreads();
  return value;
}

}  // namespace trajkern::cuda
