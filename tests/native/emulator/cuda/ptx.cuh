// Stands in for csrc/cuda/ptx.cuh.
#pragma once

#include <cuda_runtime.h>

namespace trajkern::cuda {

using emulator::commit_copies;
using emulator::shared_memory;

// Both sides are touched here, in instrumented code, so that the sanitizers check their bounds and alignment.
inline void copy16_async(void* shared, const void* global) {
  const uint4 words = *static_cast<const uint4*>(global);
  *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
  emulator::start_copy(shared, &words);
}

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

inline void mma_int8(int (&c)[4], uint4 a, uint2 b) { emulator::mma_int8(c, {a.x, a.y, a.z, a.w, b.x, b.y}); }
inline void mma_tf32(float (&c)[4], uint4 a, uint2 b) { emulator::mma_tf32(c, {a.x, a.y, a.z, a.w, b.x, b.y}); }

}  // namespace trajkern::cuda
