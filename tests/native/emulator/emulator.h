// Runs CUDA kernels on the host, one fiber for each thread. For tests only.
//
// Blocks, warps and lanes are resumed in shuffled order, and each runs as far ahead as barriers allow, so code that
// leans on an order which CUDA does not promise computes a wrong result. Shared memory starts as garbage.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Few, so that grid-stride loops go round at small sizes.
constexpr int kMultiprocessors = 3, kBlocksPerMultiprocessor = 1;

// A device's context is its count of selections, which is 0 until the context exists.
constexpr int kDevices = 2;
inline int selections[kDevices];
inline thread_local int* current_context;

void run_grid(dim3 grid, int threads, int shared_bytes, bool cooperative, const std::function<void()>& kernel);

void sync_block();
void sync_grid();
char* shared_memory();

struct LaneData {
  uint32_t words[6];
};

// Waits for the whole warp, and returns what each of its 32 lanes brought.
const LaneData* exchange(const LaneData& own);

// The target holds garbage from now until its group has been waited for.
void start_copy(void* target, const void* sixteen_bytes);
void commit_copies();
void wait_for_copies(int pending);

void mma_int8(int (&c)[4], const LaneData& fragments);
void mma_tf32(float (&c)[4], const LaneData& fragments);

[[noreturn]] void fail(const char* reason);

}  // namespace emulator
