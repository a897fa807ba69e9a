// How far a float32 class score, offset + weights . x, can be from the exact one. docs/kernels.md has the proof.
#pragma once

#include "common/int8_bound.h"

namespace trajkern {

// An overflow gives NaN or infinite ends, so callers rule a class out only by `lower > limit`.
TRAJKERN_INLINE Interval<float> class_interval(float dot, float offset, float weight_norm, float x_norm, int width) {
  const float slack = (x_norm * weight_norm + __builtin_fabsf(offset)) * ((width + 128) * 0x1p-23f) + kAbsoluteSlack;
  return {dot + offset - slack, dot + offset + slack};
}

}  // namespace trajkern
