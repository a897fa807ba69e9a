#include "cpu/roots.h"

#include <cmath>
#include <numeric>

#include "cpu/threads.h"

namespace trajkern::cpu {
namespace {

constexpr int64_t kValuesPerTask = 1 << 16;

void fold_row(const Target& target, const float* values, int count, int width, float* roots) {
  std::fill_n(roots, width, 0.f);
  double total = 0;
  for (int first = 0; first < count; first += width) {
    total += target.add_roots(values + first, lesser(width, count - first), roots);
  }
  if (std::isinf(total)) {  // a float32 sum may have overflowed
    total = std::accumulate(values, values + count, 0.0, [](double sum, float x) { return sum + std::abs(x); });
  }
  const float scale = !std::isfinite(total) ? kNan : total > 0 ? 1 / std::sqrt(total) : 0;
  for (int i = 0; i < width; ++i) roots[i] *= scale;
}

}  // namespace

int64_t folded_width(const std::vector<State>& states, int width) {
  int64_t total = 0;
  for (const State& state : states) total += lesser(state.columns, width);
  return total;
}

void fold_roots(const Target& target, const std::vector<State>& states, int64_t batch, int width, float* path,
                int threads) {
  const int64_t pitch = folded_width(states, width), columns = folded_width(states, INT32_MAX);
  const int64_t step = ceil_div(kValuesPerTask, columns);
  parallel_for(threads_for(threads, 4.0 * batch * columns), ceil_div(batch, step), [&](int64_t task, int) {
    const int64_t first = task * step, end = lesser(batch, first + step);
    float* roots = path;
    for (const State& state : states) {
      const int kept = lesser(state.columns, width);
      for (int64_t row = first; row < end; ++row) {
        fold_row(target, state.values + row * state.pitch, state.columns, kept, roots + row * pitch);
      }
      roots += kept;
    }
  });
}

}  // namespace trajkern::cpu
