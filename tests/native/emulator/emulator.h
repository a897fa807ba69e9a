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

constexpr int kDevices = 2, kWatchedRanges = 2;

// Counts the bytes that __ldg and asynchronous copies read from a range of global memory.
struct WatchedRange {
  uintptr_t start, size;
  int64_t bytes, most_by_one_block;  // the latter within one launch
};

// What tests set and read, through ctypes. tests/ops/emulated_gpu.py has the same layout.
struct Gpu {
  int compute_capability = 90;
  int launches = 0;
  int selections[kDevices] = {};  // a device's context is its entry, which is 0 until the context exists
  WatchedRange watched[kWatchedRanges] = {};
};
extern "C" [[gnu::visibility("default")]] Gpu emulated_gpu;

inline thread_local int* current_context;

inline bool is_turing() { return emulated_gpu.compute_capability < 80; }

void count_read(const void* address, int bytes);

void run_grid(dim3 grid, int threads, int shared_bytes, bool cooperative, const std::function<void()>& kernel);

void sync_block();
void sync_grid();
char* shared_memory();

struct LaneData {
  uint32_t words[10];
};

// Waits for the whole warp, and returns what each of its 32 lanes brought, after `once` has worked on it.
const LaneData* exchange(const LaneData& own, void (*once)(LaneData*) = nullptr);

// The target holds garbage from now until its group has been waited for.
void start_copy(void* target, const void* sixteen_bytes);
void commit_copies();
void wait_for_copies(int pending);

// For `exchange`. A lane brings A in words 0 to 3, B in words 4 and 5, and C in words 6 to 9, where the result goes.
void mma_int8_narrow(LaneData* lanes);
void mma_int8(LaneData* lanes);
void mma_tf32(LaneData* lanes);

[[noreturn]] void fail(const char* reason);

}  // namespace emulator
