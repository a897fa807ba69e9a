// The hardware instructions that CUDA C++ has no name for. The test emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Turing lacks asynchronous copies, TF32 and the wide int8 product. Its code never reaches them, but must assemble.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TRAJKERN_IS_TURING true
#define TRAJKERN_FROM_AMPERE(instruction) "trap;"
#else
#define TRAJKERN_IS_TURING false
#define TRAJKERN_FROM_AMPERE(instruction) instruction
#endif

namespace trajkern::cuda {

__device__ constexpr bool is_turing() { return TRAJKERN_IS_TURING; }

__device__ inline char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

__device__ inline uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Under an `if`, the compiler would work out both addresses anew for each copy.
__device__ inline void copy16_async_if(bool wanted, void* shared, const void* global) {
  asm volatile(TRAJKERN_FROM_AMPERE(
                   "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }")::
                   "r"(shared_address(shared)),
               "l"(global), "r"(int{wanted})
               : "memory");
}

__device__ inline void commit_copies() { asm volatile(TRAJKERN_FROM_AMPERE("cp.async.commit_group;")::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
__device__ inline void wait_for_copies() {
  asm volatile(TRAJKERN_FROM_AMPERE("cp.async.wait_group %0;")::"n"(Pending) : "memory");
}

// Lanes 8j to 8j + 7 name the 16-byte rows of matrix j. A lane gets word lane % 4 of row lane / 4 of each matrix.
__device__ inline uint4 load_matrices(const void* shared_row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(shared_row))
               : "memory");
  return words;
}

// c (8 x 8) += a (8 x 16) * b (16 x 8), in int8.
__device__ inline void mma_int8_narrow(int& c0, int& c1, unsigned a, unsigned b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(c0), "+r"(c1)
      : "r"(a), "r"(b));
}

// c (16 x 8) += a (16 x 32) * b (32 x 8), in int8.
__device__ inline void mma_int8(int (&c)[4], uint4 a, uint2 b) {
  asm(TRAJKERN_FROM_AMPERE(
          "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};")
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// c (16 x 8) += a (16 x 8) * b (8 x 8), reading the top 19 bits of each float32.
__device__ inline void mma_tf32(float (&c)[4], uint4 a, uint2 b) {
  asm(TRAJKERN_FROM_AMPERE(
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};")
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace trajkern::cuda
