// One block's tile of A * B^T, for int8 and for float32. All the ops are built on it.
//
// Both operands are row-major, with rows zero-padded to a multiple of 64 bytes. They pass through a ring of stages in
// shared memory, so that copies overlap multiplies.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/slice.cuh"

namespace trajkern::cuda {

// Warps are laid out WarpsM x WarpsN over the tile and WarpsK along the rows; each holds FragsM x FragsN mma results.
template <int WarpsM, int WarpsN, int WarpsK, int FragsM, int FragsN, int Stages>
struct Tile {
  static constexpr int kWarpsK = WarpsK, kFragsM = FragsM, kFragsN = FragsN, kStages = Stages;
  static constexpr int kRows = WarpsM * FragsM * 16, kColumns = WarpsN * FragsN * 8;
  static constexpr int kThreads = WarpsM * WarpsN * WarpsK * 32;
  // The odd row keeps the copies of neighbouring slices on different banks.
  static constexpr int kSliceSpan = (kRows + kColumns + (WarpsK > 1)) * kSliceBytes;
  static constexpr int kStageBytes = WarpsK * kSliceSpan;

  static constexpr int ring_bytes(bool turing) { return (turing ? 2 : Stages) * kStageBytes; }

  static __device__ int warp_row() { return warp_index() % WarpsM * FragsM * 16; }
  static __device__ int warp_column() { return warp_index() / WarpsM % WarpsN * FragsN * 8; }
  static __device__ int warp_slice() { return WarpsK > 1 ? warp_index() / (WarpsM * WarpsN) : 0; }
};

// The shapes that a kernel is compiled for.
template <class... Shapes>
struct TileList {
  static constexpr int kCount = sizeof...(Shapes);

  // Calls function(shape) with the shape at index `tile`.
  template <class Function>
  static void with(int tile, Function function) {
    if (tile < 0 || tile >= kCount) throw std::invalid_argument("there is no tile shape " + std::to_string(tile));
    int index = 0;
    ((index++ == tile ? function(Shapes{}) : void()), ...);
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

// This thread's share of copying one stage of `Rows` rows. Rows past the operand's end are skipped: their results are
// never used.
template <class Shape, int Rows>
class StageCopy {
 public:
  __device__ StageCopy(const Operand& operand, int first_byte, int first_stage_row) {
    const int piece = threadIdx.x % kThreadsPerRow, row = threadIdx.x / kThreadsPerRow;
    source_ = operand.data + row * operand.pitch + first_byte + 16 * piece;
    target_ = piece / 4 * Shape::kSliceSpan + piece_offset(first_stage_row + row, piece % 4);
    pass_bytes_ = kRowsPerPass * operand.pitch;
    rows_left_ = lesser(operand.rows, Rows) - row;
    bytes_left_ = operand.pitch - first_byte - 16 * piece;
  }

  __device__ void start(int step, char* stage) const {
    for_each_pass(step,
                  [&](int pass, bool exists) { copy16_async_if(exists, target(stage, pass), source(step, pass)); });
  }

  // Without asynchronous copies, the data waits in registers between these two. An earlier phase of the same kernel
  // may have written it, so it must not come through the read-only cache.
  __device__ void load(int step) {
    for_each_pass(step, [&](int pass, bool exists) {
      if (exists) held_[pass] = __ldcg(source(step, pass));
    });
  }
  __device__ void store(int step, char* stage) const {
    for_each_pass(step, [&](int pass, bool exists) {
      if (exists) *target(stage, pass) = held_[pass];
    });
  }

 private:
  static constexpr int kThreadsPerRow = 4 * Shape::kWarpsK, kRowsPerPass = Shape::kThreads / kThreadsPerRow;
  static constexpr int kPasses = ceil_div(Rows, kRowsPerPass), kStepBytes = Shape::kWarpsK * kSliceBytes;
  static_assert(kRowsPerPass % 8 == 0, "every pass must have the same swizzle");

  template <class Visit>
  __device__ void for_each_pass(int step, Visit visit) const {
    const int rows = step * kStepBytes < bytes_left_ ? rows_left_ : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) visit(pass, pass * kRowsPerPass < rows);
  }
  __device__ const uint4* source(int step, int pass) const {
    return reinterpret_cast<const uint4*>(source_ + (step * kStepBytes + pass * pass_bytes_));
  }
  __device__ uint4* target(char* stage, int pass) const {
    return reinterpret_cast<uint4*>(stage + target_ + pass * kRowsPerPass * kSliceBytes);
  }

  const char* source_;
  int target_, pass_bytes_, rows_left_, bytes_left_;
  uint4 held_[kPasses] = {};
};

// Adds this warp's part of the tile to `sums`, whose type chooses between int8 and float32. Bytes before `first_byte`,
// a multiple of 64, count as zero. No thread may still be using shared memory.
template <class Shape, class Sum>
__device__ void multiply_tile(Sum (&sums)[Shape::kFragsM][Shape::kFragsN][4], const Operand& a, const Operand& b,
                              int first_byte = 0) {
  constexpr int kStepBytes = Shape::kWarpsK * kSliceBytes;
  const int steps = (a.pitch - first_byte + kStepBytes - 1) / kStepBytes;
  StageCopy<Shape, Shape::kRows> left(a, first_byte, 0);
  StageCopy<Shape, Shape::kColumns> right(b, first_byte, Shape::kRows);

  const auto stage = [](unsigned step) {
    return shared_memory() + step % (is_turing() ? 2 : Shape::kStages) * Shape::kStageBytes;
  };
  const auto accumulate = [&](int step) {
    if (Shape::kWarpsK > 1 && first_byte + step * kStepBytes + Shape::warp_slice() * kSliceBytes >= a.pitch) return;
    const char* slice = stage(step) + Shape::warp_slice() * Shape::kSliceSpan;
    accumulate_slice(sums, slice + Shape::warp_row() * kSliceBytes,
                     slice + (Shape::kRows + Shape::warp_column()) * kSliceBytes);
  };

  if (is_turing()) {
    left.load(0), right.load(0);
    for (int step = 0; step < steps; ++step) {
      left.store(step, stage(step)), right.store(step, stage(step));
      __syncthreads();  // this stage is full, and every thread has left the other one
      left.load(step + 1), right.load(step + 1);
      accumulate(step);
    }
    return;
  }

  const auto start_copies = [&](int step) {
    left.start(step, stage(step)), right.start(step, stage(step));
    commit_copies();
  };
#pragma unroll
  for (int step = 0; step < Shape::kStages - 1; ++step) start_copies(step);
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<Shape::kStages - 2>();
    __syncthreads();  // this stage has landed, and the last one is free
    start_copies(step + Shape::kStages - 1);
    accumulate(step);
  }
}

}  // namespace trajkern::cuda
