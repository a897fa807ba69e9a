// One block's tile of A * B^T on the tensor cores, for int8 and for float32. All three ops are built on it.
//
// Both operands are row-major, with rows zero-padded to a multiple of 64 bytes. A dot product may take its terms in any
// order, so each lane reads 16 adjacent bytes of a row in place of the scattered words that mma names. That needs no
// packing, no ldmatrix and no swizzle, and is free of bank conflicts.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/launchers.h"

namespace trajkern::cuda {

// Warps are laid out WarpsM x WarpsN over the tile and WarpsK along the rows; each holds FragsM x FragsN mma results.
template <int WarpsM, int WarpsN, int WarpsK, int FragsM, int FragsN, int Stages>
struct Tile {
  static constexpr int kWarpsM = WarpsM, kWarpsN = WarpsN, kWarpsK = WarpsK;
  static constexpr int kFragsM = FragsM, kFragsN = FragsN, kStages = Stages;
  static constexpr int kRows = WarpsM * FragsM * 16, kColumns = WarpsN * FragsN * 8;
  static constexpr int kThreads = WarpsM * WarpsN * WarpsK * 32;
  // The odd row keeps the copies of neighbouring slices on different banks.
  static constexpr int kSliceSpan = (kRows + kColumns + (WarpsK > 1)) * kSliceBytes;
  static constexpr int kStageBytes = WarpsK * kSliceSpan;
  static constexpr int kResultPitch = kColumns + 8;
  static constexpr int kSharedBytes = greater(Stages * kStageBytes, WarpsK * kRows * kResultPitch * 4);
};

struct Int8 {
  using Result = int;
  using Fragment = uint4;

  static __device__ Fragment prepare(uint4 words) { return words; }
  static __device__ void accumulate(int (&sum)[4], const uint4& top, const uint4& bottom, const uint4& b) {
    mma_int8(sum, {top.x, bottom.x, top.y, bottom.y}, {b.x, b.y});
    mma_int8(sum, {top.z, bottom.z, top.w, bottom.w}, {b.z, b.w});
  }
};

// Float32 accuracy from three TF32 products: with x = high + low, only about 2^-21 of a term is left out.
struct Float32 {
  using Result = float;
  struct Fragment {
    uint4 high, low;
  };

  static __device__ Fragment prepare(uint4 words) {
    Fragment parts;
    split(words.x, parts.high.x, parts.low.x);
    split(words.y, parts.high.y, parts.low.y);
    split(words.z, parts.high.z, parts.low.z);
    split(words.w, parts.high.w, parts.low.w);
    return parts;
  }

  static __device__ void accumulate(float (&sum)[4], const Fragment& top, const Fragment& bottom, const Fragment& b) {
    // Tensor cores truncate as they add, a bias that grows with the sum, so the long sum is kept outside them.
    float slice[4] = {};
    multiply(slice, top.low, bottom.low, b.high);
    multiply(slice, top.high, bottom.high, b.low);
    multiply(slice, top.high, bottom.high, b.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += slice[i];
  }

 private:
  static __device__ void split(unsigned bits, unsigned& high, unsigned& low) {
    high = (bits + 0x1000u) & 0xffffe000u;
    low = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high));
  }
  static __device__ void multiply(float (&sum)[4], const uint4& top, const uint4& bottom, const uint4& b) {
    mma_tf32(sum, {top.x, bottom.x, top.y, bottom.y}, {b.x, b.y});
    mma_tf32(sum, {top.z, bottom.z, top.w, bottom.w}, {b.z, b.w});
  }
};

// The rows of a matrix from `first` on.
struct Operand {
  const char* data;
  int pitch;
  int rows;

  template <class T>
  __device__ Operand(const T* matrix, int64_t row_count, int padded_width, int64_t first)
      : data(reinterpret_cast<const char*>(matrix + first * padded_width)),
        pitch(padded_width * sizeof(T)),
        rows(static_cast<int>(row_count - first)) {}
};

// Starts copying one stage of `Rows` rows. Rows past the operand's end are skipped: their results are never used.
template <class Shape, int Rows>
__device__ void copy_stage(char* stage, const Operand& operand, int first_byte) {
  constexpr int kThreadsPerRow = 4 * Shape::kWarpsK, kRowsPerPass = Shape::kThreads / kThreadsPerRow;
  const int piece = threadIdx.x % kThreadsPerRow, byte = first_byte + 16 * piece;
  if (byte >= operand.pitch) return;
  char* target = stage + piece / 4 * Shape::kSliceSpan + piece % 4 * 16;
#pragma unroll
  for (int pass = 0; pass < Rows; pass += kRowsPerPass) {
    const int row = pass + threadIdx.x / kThreadsPerRow;
    if (row < Rows && row < operand.rows) {
      copy16_async(target + row * kSliceBytes, operand.data + row * operand.pitch + byte);
    }
  }
}

// Leaves the tile in shared memory, for `tile_result`. Bytes before `first_byte`, a multiple of 64, count as zero.
template <class Shape, class Type>
__device__ void multiply_tile(const Operand& a, const Operand& b, int first_byte = 0) {
  constexpr int kStepBytes = Shape::kWarpsK * kSliceBytes;
  char* shared = shared_memory();
  const int lane = lane_index(), warp = warp_index();
  const int first_row = warp % Shape::kWarpsM * Shape::kFragsM * 16;
  const int first_column = warp / Shape::kWarpsM % Shape::kWarpsN * Shape::kFragsN * 8;
  const int slice = warp / (Shape::kWarpsM * Shape::kWarpsN);
  const int steps = (a.pitch - first_byte + kStepBytes - 1) / kStepBytes;

  const auto start_copies = [&](int step) {
    char* stage = shared + step % Shape::kStages * Shape::kStageBytes;
    copy_stage<Shape, Shape::kRows>(stage, a, first_byte + step * kStepBytes);
    copy_stage<Shape, Shape::kColumns>(stage + Shape::kRows * kSliceBytes, b, first_byte + step * kStepBytes);
    commit_copies();
  };

  __syncthreads();  // the last tile's results are still being read
#pragma unroll
  for (int step = 0; step < Shape::kStages - 1; ++step) start_copies(step);

  typename Type::Result sums[Shape::kFragsM][Shape::kFragsN][4] = {};
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<Shape::kStages - 2>();
    __syncthreads();  // this stage has landed, and the last one is free
    start_copies(step + Shape::kStages - 1);
    if (Shape::kWarpsK > 1 && first_byte + step * kStepBytes + slice * kSliceBytes >= a.pitch) continue;

    const char* rows = shared + step % Shape::kStages * Shape::kStageBytes + slice * Shape::kSliceSpan + 16 * lane;
    const auto eight_rows = [&](int row) {
      return Type::prepare(*reinterpret_cast<const uint4*>(rows + row * kSliceBytes));
    };
    typename Type::Fragment right[Shape::kFragsN];
#pragma unroll
    for (int n = 0; n < Shape::kFragsN; ++n) right[n] = eight_rows(Shape::kRows + first_column + 8 * n);
#pragma unroll
    for (int m = 0; m < Shape::kFragsM; ++m) {
      const auto top = eight_rows(first_row + 16 * m), bottom = eight_rows(first_row + 16 * m + 8);
#pragma unroll
      for (int n = 0; n < Shape::kFragsN; ++n) Type::accumulate(sums[m][n], top, bottom, right[n]);
    }
  }

  __syncthreads();  // the results overwrite the stages
  struct alignas(8) Pair {
    typename Type::Result first, second;
  };
#pragma unroll
  for (int m = 0; m < 2 * Shape::kFragsM; ++m) {
    const int row = slice * Shape::kRows + first_row + 8 * m + lane / 4;
    Pair* pairs = reinterpret_cast<Pair*>(shared) + (row * Shape::kResultPitch + first_column) / 2 + lane % 4;
#pragma unroll
    for (int n = 0; n < Shape::kFragsN; ++n) pairs[4 * n] = {sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]};
  }
  __syncthreads();
}

template <class Shape, class Type>
__device__ typename Type::Result tile_result(int row, int column) {
  const auto* results = reinterpret_cast<const typename Type::Result*>(shared_memory());
  typename Type::Result sum = 0;
#pragma unroll
  for (int slice = 0; slice < Shape::kWarpsK; ++slice) {
    sum += results[(slice * Shape::kRows + row) * Shape::kResultPitch + column];
  }
  return sum;
}

}  // namespace trajkern::cuda
