#include "cpu/pooling.h"

#include <vector>

#include "cpu/threads.h"

namespace trajkern::cpu {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15;

void pool_channels_first(const Target& target, const Maps& maps, float* means, int64_t stride, int threads) {
  const int64_t step = ceil_div(kValuesPerTask, maps.positions), runs = ceil_div(maps.channels, step);
  parallel_for_cached(threads, maps.batch * runs, [&](int64_t task, int) {
    const int64_t input = task / runs, first = task % runs * step;
    target.row_means(maps.values + (input * maps.channels + first) * maps.positions,
                     lesser(step, maps.channels - first), maps.positions, means + input * stride + first);
  });
}

// Stretches of positions are summed apart, so that one image fills the threads and each reads in order.
void pool_channels_last(const Target& target, const Maps& maps, float* means, int64_t stride, int threads) {
  const int64_t channels = maps.channels, positions = maps.positions;
  const int64_t step = lesser<int64_t>(256, greater<int64_t>(16, kValuesPerTask / channels));
  const int64_t stretches = ceil_div(positions, step);
  std::vector<float> sums(maps.batch * stretches * channels);
  parallel_for_cached(threads, maps.batch * stretches, [&](int64_t task, int) {
    const int64_t first = task % stretches * step;
    const float* rows = maps.values + (task / stretches * positions + first) * channels;
    for (int64_t row = 0; row < lesser(step, positions - first); ++row) {
      target.add_scaled(rows + row * channels, 1, channels, &sums[task * channels]);
    }
  });
  for (int64_t task = 0; task < maps.batch * stretches; ++task) {
    float* row = means + task / stretches * stride;
    if (task % stretches == 0) std::fill_n(row, channels, 0.f);
    target.add_scaled(&sums[task * channels], 1.f / positions, channels, row);
  }
}

}  // namespace

void pool(const Target& target, const Maps& maps, float* means, int64_t stride, int threads) {
  threads = threads_for(threads, 4.0 * maps.batch * maps.channels * maps.positions);
  (maps.channels_last ? pool_channels_last : pool_channels_first)(target, maps, means, stride, threads);
}

}  // namespace trajkern::cpu
