#include "cpu/threads.h"

#ifndef _WIN32
#include <pthread.h>
#endif
#include <time.h>

#include <chrono>
#include <future>
#include <vector>

namespace trajkern::cpu {
namespace {

std::atomic<OpenMpParallel> borrowed{nullptr};
int (*borrowed_thread_number)() = nullptr;

thread_local InterruptCheck* active_check = nullptr;
// A check may have to wait for Python's lock, which a call that is shorter than this never does.
constexpr double kSecondsBetweenChecks = 0.1;

double seconds() {
#ifdef CLOCK_MONOTONIC_COARSE
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);  // a few nanoseconds, which even the shortest task can afford
  return now.tv_sec + 1e-9 * now.tv_nsec;
#else
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

struct Team {
  const std::function<void(int)>& body;
  int (*thread_number)();
  std::atomic<int> workers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void work(void* data) {
    Team& team = *static_cast<Team*>(data);
    try {
      team.body(team.thread_number ? team.thread_number() : team.workers++);
    } catch (...) {
      if (!team.failed.exchange(true)) team.error = std::current_exception();
    }
  }
};

}  // namespace

InterruptCheck::InterruptCheck(void (*check)()) : check_(check), due_(seconds() + kSecondsBetweenChecks) {
  active_check = this;
}

InterruptCheck::~InterruptCheck() { active_check = nullptr; }

bool InterruptCheck::is_active() { return active_check; }

void InterruptCheck::poll() {
  InterruptCheck* const self = active_check;
  if (!self || seconds() < self->due_) return;
  self->check_();
  self->due_ = seconds() + kSecondsBetweenChecks;
}

void borrow_threads(OpenMpParallel parallel, int (*thread_number)()) {
  borrowed_thread_number = thread_number;
#ifdef _WIN32
  borrowed = parallel;
#else
  // In a forked child, GNU OpenMP waits for ever on threads that stayed in the parent.
  if (!borrowed.exchange(parallel)) pthread_atfork(nullptr, nullptr, [] { borrowed = nullptr; });
#endif
}

void run_on_threads(int threads, const std::function<void(int)>& body) {
  const OpenMpParallel parallel = borrowed;
  Team team{body, parallel ? borrowed_thread_number : nullptr};
  if (parallel) {
    parallel(Team::work, &team, threads, 0);
  } else {
    std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
    for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, Team::work, &team));
    Team::work(&team);
  }
  if (team.error) std::rethrow_exception(team.error);
}

}  // namespace trajkern::cpu
