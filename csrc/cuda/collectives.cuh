// Reductions over a warp and over a block. Every thread of the group must call them, and every one gets the result.
#pragma once

#include <cooperative_groups.h>

#include "common/values.h"
#include "cuda/ptx.cuh"

namespace trajkern::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }

// Needs a cooperative launch.
__device__ inline void sync_grid() { cooperative_groups::this_grid().sync(); }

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

// Adds up each of `values` over each aligned group of `Lanes` lanes, in `warp_reduce`'s order but with fewer shuffles.
// The totals are dealt out in order: each goes to Lanes / Count adjacent lanes.
template <int Lanes = 32, class T, int Count>
__device__ T warp_sums(const T (&values)[Count]) {
  if constexpr (Count == 1) {
    return warp_reduce<Lanes>(values[0], Sum{});
  } else {
    const bool second_half = lane_index() & Lanes / 2;
    T kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const T first = values[i], second = values[i + Count / 2];
      kept[i] = (second_half ? second : first) + __shfl_xor_sync(kAllLanes, second_half ? first : second, Lanes / 2);
    }
    return warp_sums<Lanes / 2>(kept);
  }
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
