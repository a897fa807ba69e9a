// The mean over positions of a block's output.
#pragma once

#include "cpu/target.h"

namespace trajkern::cpu {

// `values` is (outer, positions, inner), and `means` (outer, inner).
void pool(const Target& target, const float* values, int64_t outer, int64_t positions, int64_t inner, float* means,
          int threads);

}  // namespace trajkern::cpu
