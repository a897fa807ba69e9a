// A warp's product over one slice, 64 bytes of each row, in shared memory.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/launchers.h"

namespace trajkern::cuda {

// Where a row keeps one of its four 16-byte pieces. The swizzle spreads any eight adjacent rows over all the banks.
__device__ inline int piece_offset(int row, int piece) { return row * kSliceBytes + 16 * (piece ^ (row >> 1 & 3)); }

// A slice is two products deep. This is mma's A operand for one of them, from rows 16m to 16m + 15.
__device__ inline uint4 load_left(const char* rows, int m, int half) {
  return load_matrices(rows + 16 * m * kSliceBytes + piece_offset(lane_index() % 16, 2 * half + lane_index() / 16));
}

// The B operands of both, from rows 8n to 8n + 7.
__device__ inline uint4 load_right(const char* rows, int n) {
  return load_matrices(rows + 8 * n * kSliceBytes + piece_offset(lane_index() % 8, lane_index() / 8));
}

// The place of sums[m][n][i] in the warp's result.
__device__ inline int result_row(int m, int i) { return 16 * m + 8 * (i / 2) + lane_index() / 4; }
__device__ inline int result_column(int n, int i) { return 8 * n + 2 * (lane_index() % 4) + i % 2; }

__device__ inline void multiply_int8(int (&sum)[4], uint4 a, uint2 b) {
  if (!is_turing()) return mma_int8(sum, a, b);
  mma_int8_narrow(sum[0], sum[1], a.x, b.x);
  mma_int8_narrow(sum[2], sum[3], a.y, b.x);
  mma_int8_narrow(sum[0], sum[1], a.z, b.y);
  mma_int8_narrow(sum[2], sum[3], a.w, b.y);
}

template <int M, int N>
__device__ void accumulate_slice(int (&sums)[M][N][4], const char* a, const char* b) {
  uint4 right[N];
#pragma unroll
  for (int n = 0; n < N; ++n) right[n] = load_right(b, n);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const uint4 left = load_left(a, m, half);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        multiply_int8(sums[m][n], left, half ? uint2{right[n].z, right[n].w} : uint2{right[n].x, right[n].y});
      }
    }
  }
}

// Float32 accuracy from three TF32 products: with x = high + low, only about 2^-21 of a term is left out.
struct Split {
  uint4 high, low;

  Split() = default;
  __device__ explicit Split(uint4 words) {
    split(words.x, high.x, low.x);
    split(words.y, high.y, low.y);
    split(words.z, high.z, low.z);
    split(words.w, high.w, low.w);
  }

 private:
  static __device__ void split(unsigned bits, unsigned& high, unsigned& low) {
    high = (bits + 0x1000u) & 0xffffe000u;
    low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
  }
};

// `first` and `second` are the A operands of the slice's two halves.
__device__ inline void multiply_split(float (&sum)[4], const Split& first, const Split& second, const Split& right) {
  // Tensor cores truncate as they add, a bias that grows with the sum, so the long sum is kept outside them.
  float slice[4] = {};
  const auto multiply = [&](uint4 a0, uint4 a1, uint4 b) {
    mma_tf32(slice, a0, {b.x, b.y});
    mma_tf32(slice, a1, {b.z, b.w});
  };
  multiply(first.low, second.low, right.high);
  multiply(first.high, second.high, right.low);
  multiply(first.high, second.high, right.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] += slice[i];
}

// The same sums without tensor cores, and as accurate: they too are added up a slice at a time.
template <int M, int N>
__device__ void accumulate_by_fma(float (&sums)[M][N][4], const char* a, const char* b) {
  float slice[M][N][4] = {};
#pragma unroll 1
  for (int piece = 0; piece < 4; ++piece) {
#pragma unroll
    for (int j = 0; j < M * N * 4; ++j) {
      const int m = j / 4 % M, n = j / 4 / M, i = j % 4;
      const float4 x = *reinterpret_cast<const float4*>(a + piece_offset(result_row(m, i), piece));
      const float4 y = *reinterpret_cast<const float4*>(b + piece_offset(result_column(n, i), piece));
      slice[m][n][i] = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, slice[m][n][i]))));
    }
  }
#pragma unroll
  for (int j = 0; j < M * N * 4; ++j) sums[j / 4 % M][j / 4 / M][j % 4] += slice[j / 4 % M][j / 4 / M][j % 4];
}

template <int M, int N>
__device__ void accumulate_by_tf32(float (&sums)[M][N][4], const char* a, const char* b) {
  Split right[N];
#pragma unroll
  for (int n = 0; n < N; ++n) right[n] = Split(load_right(b, n));
#pragma unroll
  for (int m = 0; m < M; ++m) {
    const Split first(load_left(a, m, 0)), second(load_left(a, m, 1));
#pragma unroll
    for (int n = 0; n < N; ++n) multiply_split(sums[m][n], first, second, right[n]);
  }
}

template <int M, int N>
__device__ void accumulate_slice(float (&sums)[M][N][4], const char* a, const char* b) {
  is_turing() ? accumulate_by_fma(sums, a, b) : accumulate_by_tf32(sums, a, b);
}

}  // namespace trajkern::cuda
