// The inner loops of one instruction set. The ops reach the vector units only through this table.
#pragma once

#include "cpu/knn_loops.h"

namespace trajkern::cpu {

// While it works, a product may fetch kLaterBytes for each step of depth into the cache, from the address `later` on.
using Multiply = void (*)(const void* const* rows, int count, const Word* panel, int depth, float* tile,
                          uintptr_t later);
constexpr int kLaterBytes = 32;
// A panel of float64 has the bytes of any other.
constexpr int kWidePanel = kPanel / 2;

struct Target : KnnLoops {
  const char* name;
  Multiply multiply_floats;
  Multiply multiply_bfloat16;  // null where the instruction set has no such product
  void (*to_bfloat16)(const float* values, int count, Word* pairs);
  // Only the first `columns` of each row of the tile are sure to be written.
  void (*multiply_doubles)(const void* const* rows, int count, const double* panel, int depth, int columns,
                           double* tile);

  void (*subtract)(Values a, Values b, int count, float* difference);
  void (*add_scaled)(const float* values, float scale, int count, float* sums);
  void (*row_means)(const float* values, int64_t rows, int64_t width, float* means);
  // Adds sign(x) * sqrt(|x|) of each value to `sums`. Returns the sum of |x|, which may overflow as float32 does.
  double (*add_roots)(const float* values, int count, float* sums);
  float (*distance)(Values a, Values b, int count);
  // The sum of (values * scale)^2, or of values^2 if `scale` is null.
  float (*sum_squares)(const float* values, const float* scale, int count);
  // These two take one row of a tile.
  void (*gelu)(const float* values, const float* bias, float* activations);
  float (*squared_error)(const float* predictions, const float* bias, const float* targets, const float* scale);
};

}  // namespace trajkern::cpu
