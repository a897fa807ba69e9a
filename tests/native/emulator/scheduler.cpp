// Fibers, barriers and asynchronous copies.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Gpu emulated_gpu;

namespace {

enum class Wait { kWarp, kBlock, kGrid, kFinished };

struct Copy {
  void* target;
  char bytes[16];
  int group;
};

// ucontext starts a fiber; the builtin jumps switch to it, since they make no system call.
struct Fiber {
  static constexpr size_t kStackBytes = 66 * 1024 + 64;  // not a power of two, so that stacks spread over cache sets
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  void* resume_point[5];
  bool started = false;
  Wait wait;
  std::vector<Copy> copies;
  int groups;
};

struct Warp {
  LaneData slots[2][32];  // lanes fill one while slower lanes still read the other
  int parity = 0;
  void (*once)(LaneData*) = nullptr;
};

struct Block {
  dim3 index;
  std::vector<char> shared;
  std::vector<Warp> warps;
  std::unique_ptr<Fiber>* fibers;
  int64_t bytes_read[kWatchedRanges] = {};
};

std::vector<std::unique_ptr<Fiber>> fiber_pool;
std::minstd_rand random_order(1);
void* scheduler_point[5];
const std::function<void()>* current_kernel;
bool is_cooperative;
Block* current_block;
Fiber* current_fiber;

// Other fibers run during these calls, so the compiler must not assume what they leave in registers.
[[gnu::noipa]] void jump(void** point) { __builtin_longjmp(point, 1); }

[[gnu::noipa]] void suspend(Wait wait) {
  current_fiber->wait = wait;
  if (!__builtin_setjmp(current_fiber->resume_point)) jump(scheduler_point);
}

void fiber_main() {
  for (;;) {
    current_fiber->groups = 0;
    (*current_kernel)();
    if (!current_fiber->copies.empty()) fail("a thread ended with copies in flight");
    suspend(Wait::kFinished);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, Fiber::kStackBytes};
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

[[gnu::noipa]] Wait resume(unsigned thread) {
  threadIdx.x = thread;
  current_fiber = current_block->fibers[thread].get();
  if (!__builtin_setjmp(scheduler_point)) {
    if (!current_fiber->started) start(*current_fiber);
    jump(current_fiber->resume_point);
  }
  return current_fiber->wait;
}

// Runs members 0 to count - 1 in shuffled order, again and again while they all stop at this level's barrier.
template <class RunMember, class Release>
Wait run_group(unsigned count, Wait barrier, RunMember run_member, Release release) {
  for (;; release()) {
    // An odd stride permutes 0 to 31. It costs one random number, where a full shuffle would outweigh the kernel.
    const unsigned bits = random_order() >> 8, stride = bits | 1, flip = bits >> 5;
    std::optional<Wait> wait;
    for (unsigned i = 0; i < 32; ++i) {
      const unsigned member = ((i * stride + (bits >> 10)) ^ flip) % 32;
      if (member >= count) continue;
      const Wait reached = run_member(member);
      if (reached != wait.value_or(reached)) fail("threads disagree about which barrier comes next");
      wait = reached;
    }
    if (wait != barrier) return *wait;
  }
}

Wait run_block(Block& block) {
  current_block = &block;
  blockIdx = block.index;
  const auto run_warp = [&](unsigned warp) {
    return run_group(
        32, Wait::kWarp, [&](unsigned lane) { return resume(32 * warp + lane); },
        [&own = block.warps[warp]] {
          if (own.once) own.once(own.slots[own.parity]);
          own.parity ^= 1;
        });
  };
  return run_group(block.warps.size(), Wait::kBlock, run_warp, [] {});
}

}  // namespace

void run_grid(dim3 grid, int threads, int shared_bytes, bool cooperative, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  ++emulated_gpu.launches;
  gridDim = grid, blockDim = dim3(threads), current_kernel = &kernel, is_cooperative = cooperative;
  std::vector<unsigned> order(grid.x * grid.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);

  const size_t resident = cooperative ? order.size() : 1;
  while (fiber_pool.size() < resident * threads) fiber_pool.push_back(std::make_unique<Fiber>());
  for (size_t first = 0; first < order.size(); first += resident) {
    std::vector<Block> blocks;
    for (size_t i = 0; i < resident; ++i) {
      blocks.push_back({dim3(order[first + i] % grid.x, order[first + i] / grid.x, 0),
                        std::vector<char>(shared_bytes, -1), std::vector<Warp>(threads / 32),
                        &fiber_pool[i * threads]});
    }
    run_group(resident, Wait::kGrid, [&](unsigned i) { return run_block(blocks[i]); }, [] {});
  }
}

void sync_block() { suspend(Wait::kBlock); }

void sync_grid() {
  if (!is_cooperative) fail("a grid barrier needs a cooperative launch");
  suspend(Wait::kGrid);
}

char* shared_memory() { return current_block->shared.data(); }

void count_read(const void* address, int bytes) {
  for (int i = 0; i < kWatchedRanges; ++i) {
    WatchedRange& range = emulated_gpu.watched[i];
    if (reinterpret_cast<uintptr_t>(address) - range.start >= range.size) continue;
    range.bytes += bytes;
    range.most_by_one_block = std::max(range.most_by_one_block, current_block->bytes_read[i] += bytes);
  }
}

const LaneData* exchange(const LaneData& own, void (*once)(LaneData*)) {
  Warp& warp = current_block->warps[threadIdx.x / 32];
  warp.once = once;
  LaneData* slots = warp.slots[warp.parity];
  slots[threadIdx.x % 32] = own;
  suspend(Wait::kWarp);
  return slots;
}

void start_copy(void* target, const void* sixteen_bytes) {
  Copy copy{target, {}, current_fiber->groups};
  std::memcpy(copy.bytes, sixteen_bytes, 16);
  current_fiber->copies.push_back(copy);
}

void commit_copies() { ++current_fiber->groups; }

void wait_for_copies(int pending) {
  auto& copies = current_fiber->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current_fiber->groups - pending; ++copy) {
    std::memcpy(copy->target, copy->bytes, 16);
  }
  copies.erase(copies.begin(), copy);
}

void fail(const char* reason) {
  std::fprintf(stderr, "CUDA emulator: %s (block %u, thread %u)\n", reason, blockIdx.x, threadIdx.x);
  std::abort();
}

}  // namespace emulator
