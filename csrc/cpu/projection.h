// Brings the states of a run of blocks to the common width of a path.
#pragma once

#include "cpu/matrix.h"

namespace trajkern::cpu {

class Projection {
 public:
  // `matrix` is (width, columns).
  Projection(const Target& target, const float* matrix, int width, int columns);
  int width() const { return width_; }
  int columns() const { return columns_; }
  // Each state is (batch, width). The product of its row b goes to path + b * pitch + state * columns.
  void run(const std::vector<const float*>& states, int64_t batch, bool unit, float* path, int64_t pitch,
           int threads) const;

 private:
  const Target& target_;
  int width_, columns_;
  PackedMatrix matrix_;
};

}  // namespace trajkern::cpu
