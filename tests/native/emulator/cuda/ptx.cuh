// Stands in for csrc/cuda/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

namespace trajkern::cuda {

using emulator::is_turing;
using emulator::shared_memory;

inline void require_ampere() {
  if (is_turing()) emulator::fail("Turing has no such instruction");
}

// Both sides are touched here, in instrumented code, so that the sanitizers check their bounds and alignment.
inline void copy16_async_if(bool wanted, void* shared, const void* global) {
  require_ampere();
  if (!wanted) return;
  const uint4 words = __ldg(static_cast<const uint4*>(global));
  *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
  emulator::start_copy(shared, &words);
}

inline void commit_copies() { require_ampere(), emulator::commit_copies(); }

template <int Pending>
void wait_for_copies() {
  require_ampere(), emulator::wait_for_copies(Pending);
}

// ldmatrix.x4, from the PTX manual: lanes 8j to 8j + 7 give the rows of matrix j, and four adjacent lanes get a row.
inline uint4 load_matrices(const void* shared_row) {
  const uint4 row = *static_cast<const uint4*>(shared_row);
  const emulator::LaneData* lanes = emulator::exchange({row.x, row.y, row.z, row.w}) + threadIdx.x % 32 / 4;
  const int word = threadIdx.x % 4;
  return {lanes[0].words[word], lanes[8].words[word], lanes[16].words[word], lanes[24].words[word]};
}

template <class Sum>
void mma(void (*instruction)(emulator::LaneData*), Sum (&c)[4], uint4 a, uint2 b) {
  emulator::LaneData own{a.x, a.y, a.z, a.w, b.x, b.y};
  std::memcpy(own.words + 6, c, sizeof(c));
  std::memcpy(c, emulator::exchange(own, instruction)[threadIdx.x % 32].words + 6, sizeof(c));
}

inline void mma_int8_narrow(int& c0, int& c1, unsigned a, unsigned b) {
  int c[4] = {c0, c1};
  mma(emulator::mma_int8_narrow, c, {a, 0, 0, 0}, {b, 0});
  c0 = c[0], c1 = c[1];
}

inline void mma_int8(int (&c)[4], uint4 a, uint2 b) { require_ampere(), mma(emulator::mma_int8, c, a, b); }
inline void mma_tf32(float (&c)[4], uint4 a, uint2 b) { require_ampere(), mma(emulator::mma_tf32, c, a, b); }

}  // namespace trajkern::cuda
