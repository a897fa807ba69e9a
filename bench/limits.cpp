// Measures what the processor can do at most, with the kernels' own instructions. Usage: limits THREADS
#include TRAJKERN_SIMD_HEADER

#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "cpu/buffer.h"

using namespace trajkern;
using namespace trajkern::cpu;

namespace {

// The best of several tries, for `amount` of work on each thread.
template <class Run>
void report(const char* name, int threads, double amount, Run run) {
  double best = 0;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(run, thread);
    for (std::thread& thread : team) thread.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = greater(best, threads * amount / elapsed.count());
  }
  std::printf("%s %g\n", name, best);
}

template <class Sums, class Add>
void report_products(const char* name, int threads, int per_lane, Add add) {
  constexpr int kSteps = 1 << 22;
  report(name, threads, 2.0 * per_lane * kLanes * kSumVectors * kSteps, [=](int) {
    Sums sums[kSumVectors] = {};
    Words operand = {};
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
      for (Sums& sum : sums) {
        asm volatile("" : "+v"(operand));  // or equal products would be computed once
        sum = add(sum, operand);
      }
    }
#pragma GCC unroll 24
    for (const Sums& sum : sums) asm volatile("" : : "v"(sum));
  });
}

void report_reading(const char* name, int threads, int64_t bytes) {
  const int64_t words = bytes / 4 / threads / 256 * 256, passes = (int64_t{2} << 30) / bytes;
  const Buffer<Word> buffer(threads * words);
  std::memset(buffer.data(), 1, 4 * threads * words);
  report(name, threads, 4.0 * words * passes, [&](int thread) {
    for (int pass = 0; pass < passes; ++pass) {
      Words sum = {};
      for (int64_t i = 0; i < words / 4; i += kLanes) {
        for (int stream = 0; stream < 4; ++stream)
          sum ^= load<Words>(buffer.data() + thread * words + stream * (words / 4) + i);
      }
      asm volatile("" : : "v"(sum) : "memory");
    }
  });
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::stoi(arguments[1]);
  report_products<Floats>("float32", threads, 1,
                          [](Floats sum, Words x) { return multiply_add(Floats(x), Floats(x), sum); });
  report_products<Words>("int8", threads, 4, [](Words sum, Words x) { return add_code_products(sum, x, x); });
#ifdef TRAJKERN_HAS_BFLOAT16
  report_products<Floats>("bfloat16", threads, 2, [](Floats sum, Words x) { return add_bfloat16_products(sum, x, x); });
#endif
  report_reading("cache", threads, 8 << 20);
  report_reading("memory", threads, 512 << 20);
}
