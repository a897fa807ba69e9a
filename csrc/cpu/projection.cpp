#include "cpu/projection.h"

#include <cmath>
#include <numeric>

namespace trajkern::cpu {
namespace {

constexpr int kBlockRows = 72;

// A zero vector stays zero.
void to_unit_length(const Target& target, const float* values, int count, float* unit) {
  double norm2 = target.sum_squares(values, nullptr, count);
  if (!is_codable(norm2)) {  // the squares left float32's range
    norm2 = std::accumulate(values, values + count, 0.0, [](double sum, double x) { return sum + x * x; });
  }
  std::fill_n(unit, count, 0.f);
  target.add_scaled(values, 1 / greater(std::sqrt(norm2), 1e-37), count, unit);
}

}  // namespace

Projection::Projection(const Target& target, const float* matrix, int width, int columns)
    : target_(target),
      width_(width),
      columns_(columns),
      matrix_(target, columns, width, Form::kDense, [=](int64_t j, int64_t i) { return matrix[i * columns + j]; }) {}

void Projection::run(const std::vector<const float*>& states, int64_t batch, bool unit, float* path, int64_t pitch,
                     int threads) const {
  const int64_t layers = states.size(), rows = batch * layers;
  threads = threads_for(threads, 1.0 * rows * width_ * columns_);
  for_each_block(threads, rows, kBlockRows, [&](int64_t first, int count, int team) {
    TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
    const Rows<float> inputs(buffer, count, width_);
    float* outputs[kBlockRows];
    for (int row = 0; row < count; ++row) {
      const int64_t sample = (first + row) / layers, layer = (first + row) % layers;
      const float* state = states[layer] + sample * width_;
      if (unit) to_unit_length(target_, state, width_, inputs[row]);
      if (!unit) std::copy_n(state, width_, inputs[row]);
      outputs[row] = path + sample * pitch + layer * columns_;
    }
    matrix_.multiply(
        team, count, [&](int row) { return inputs[row]; },
        [&](int row, int64_t panel, const float* values) {
          std::copy_n(values, lesser<int64_t>(kPanel, columns_ - panel * kPanel), outputs[row] + panel * kPanel);
        });
  });
}

}  // namespace trajkern::cpu
