#include "cpu/pooling.h"

#include <vector>

#include "cpu/threads.h"

namespace trajkern::cpu {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15;

}  // namespace

void pool(const Target& target, const float* values, int64_t outer, int64_t positions, int64_t inner, float* means,
          int threads) {
  threads = threads_for(threads, 4.0 * outer * positions * inner);
  if (inner == 1) {
    const int64_t step = ceil_div(kValuesPerTask, positions);
    parallel_for_cached(threads, ceil_div(outer, step), [&](int64_t task, int) {
      const int64_t first = task * step;
      target.row_means(values + first * positions, lesser(step, outer - first), positions, means + first);
    });
    return;
  }

  // Stretches of positions are summed apart, so that one image fills the threads and each reads in order.
  const int64_t step = lesser<int64_t>(256, greater<int64_t>(16, kValuesPerTask / inner));
  const int64_t stretches = ceil_div(positions, step);
  std::vector<float> sums(outer * stretches * inner);
  parallel_for_cached(threads, outer * stretches, [&](int64_t task, int) {
    const int64_t first = task % stretches * step;
    const float* rows = values + (task / stretches * positions + first) * inner;
    for (int64_t row = 0; row < lesser(step, positions - first); ++row) {
      target.add_scaled(rows + row * inner, 1, inner, &sums[task * inner]);
    }
  });
  std::fill_n(means, outer * inner, 0.f);
  for (int64_t task = 0; task < outer * stretches; ++task) {
    target.add_scaled(&sums[task * inner], 1.f / positions, inner, means + task / stretches * inner);
  }
}

}  // namespace trajkern::cpu
