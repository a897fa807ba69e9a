// Spreads tasks over threads. No result may depend on which thread takes which task.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "cpu/target.h"

namespace trajkern::cpu {

// Borrows the threads of the host's OpenMP runtime, given its GOMP_parallel and omp_get_thread_num. A pool of our own
// would compete for the cores with torch's, which keeps spinning after each op. Without one, and after a fork, threads
// are started as needed.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void borrow_threads(OpenMpParallel parallel, int (*thread_number)());

// While it exists, the loops below call `check` about ten times a second, on this thread and between tasks. If that
// throws, they stop and pass the exception on.
class InterruptCheck {
 public:
  explicit InterruptCheck(void (*check)());
  InterruptCheck(const InterruptCheck&) = delete;
  ~InterruptCheck();

  static bool is_active();
  static void poll();

 private:
  void (*check_)();
  double due_;
};

// Runs `body` on at most `threads` threads, each with its own worker number, and rethrows the first exception.
void run_on_threads(int threads, const std::function<void(int worker)>& body);

// Calls run(task, worker) for each task, in order of their numbers as threads become free.
template <class Run>
void parallel_for(int threads, int64_t tasks, Run run) {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) InterruptCheck::poll(), run(task, 0);
    return;
  }
  // All the threads are asked for even if tasks are fewer, because OpenMP ends those that a smaller team leaves out.
  std::atomic<int64_t> next{0};
  run_on_threads(threads, [&](int worker) {
    try {
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
        InterruptCheck::poll(), run(task, worker);
    } catch (...) {
      next = tasks;  // so that the other threads stop too
      throw;
    }
  });
}

// The same, for data that torch has just written. Each thread starts on the share that torch gives it, from the end,
// since that is still in its cache.
template <class Run>
void parallel_for_cached(int threads, int64_t tasks, Run run) {
  if (threads <= 1 || tasks <= 1) return parallel_for(1, tasks, run);
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Share> shares(threads);
  run_on_threads(threads, [&](int worker) {
    try {
      for (int i = 0; i < threads; ++i) {
        const int owner = (worker + i) % threads;
        const int64_t first = tasks * owner / threads, last = tasks * (owner + 1) / threads - 1;
        for (int64_t task; (task = last - shares[owner].taken.fetch_add(1, std::memory_order_relaxed)) >= first;)
          InterruptCheck::poll(), run(task, worker);
      }
    } catch (...) {
      for (Share& share : shares) share.taken = tasks;
      throw;
    }
  });
}

// Under this many multiplications, waking a thread takes longer than the work.
inline int threads_for(int threads, double multiplications) { return multiplications < 3e5 ? 1 : greater(threads, 1); }

// Calls run(first, count, threads) on blocks of at most `max_block` rows. Many blocks get a thread each. A few get all
// the threads in turn, to split the weights between them, since reading those is then most of the work.
template <class Run>
void for_each_block(int threads, int64_t rows, int max_block, Run run) {
  const int64_t tiles = ceil_div(rows, kTileRows), least_blocks = ceil_div(tiles, max_block / kTileRows);
  const bool many = least_blocks >= 2 * threads;
  const int64_t blocks = many ? lesser(tiles, round_up(least_blocks, threads)) : least_blocks;
  parallel_for(many ? threads : 1, blocks, [&](int64_t block, int) {
    const int64_t first = tiles * block / blocks * kTileRows, end = tiles * (block + 1) / blocks * kTileRows;
    run(first, static_cast<int>(lesser(end, rows) - first), many ? 1 : threads);
  });
}

}  // namespace trajkern::cpu
