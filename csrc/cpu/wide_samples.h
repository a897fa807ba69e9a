// A few float64 differences packed into panels, and their products with the rows of a matrix that needs no packing.
#pragma once

#include <algorithm>

#include "cpu/buffer.h"
#include "cpu/threads.h"

namespace trajkern::cpu {

class WideSamples {
 public:
  // Sample i is `from(i) - minus(i)`.
  template <class From, class Minus>
  WideSamples(const Target& target, Buffer<double>& buffer, int count, int width, From from, Minus minus)
      : target_(target), count_(count), width_(width), panels_(buffer.reserve(round_up(count, kWidePanel) * width)) {
    std::fill(panel(count - count % kWidePanel), panel(round_up(count, kWidePanel)), 0.0);
    for (int sample = 0; sample < count; ++sample) {
      const Values a = from(sample), b = minus(sample);
      double* column = panel(sample - sample % kWidePanel) + sample % kWidePanel;
      for (int64_t i = 0; i < width; ++i) column[i * kWidePanel] = a[i] - b[i];
    }
  }

  // Calls take(sample, row, product) for each row of the (rows, width) matrix, whose zeros a `triangular` one skips.
  template <class Take>
  void multiply(int threads, const double* matrix, int64_t rows, bool triangular, Take take) const {
    parallel_for(threads, ceil_div(rows, kTileRows), [&](int64_t task, int) {
      const int64_t first_row = task * kTileRows, start = triangular ? first_row : 0;
      const int tile_rows = lesser<int64_t>(rows - first_row, kTileRows);
      const void* inputs[kTileRows];
      for (int r = 0; r < tile_rows; ++r) inputs[r] = matrix + (first_row + r) * width_ + start;
      for (int first = 0; first < count_; first += kWidePanel) {
        alignas(64) double tile[kTileRows * kWidePanel];
        const int columns = lesser(count_ - first, kWidePanel);
        target_.multiply_doubles(inputs, tile_rows, panel(first) + start * kWidePanel, width_ - start, columns, tile);
        for (int i = 0; i < columns; ++i) {
          for (int r = 0; r < tile_rows; ++r) take(first + i, first_row + r, tile[r * kWidePanel + i]);
        }
      }
    });
  }

 private:
  double* panel(int64_t first_sample) const { return panels_ + first_sample * width_; }

  const Target& target_;
  int count_, width_;
  double* panels_;
};

}  // namespace trajkern::cpu
