// How far a float32 class score, offset + weights . x, can be from the exact one.
// docs/methods/kernels.md has the proof.
#pragma once

#include "common/int8_bound.h"

namespace trajkern {

// `additions` is the longest chain of float32 additions behind `dot`; the 128 covers every other rounding.
// An overflow gives NaN or infinite ends, so callers rule a class out only by `lower > limit`.
TRAJKERN_INLINE Interval<float> class_interval(float dot, float offset, float weight_norm, float x_norm,
                                               int additions) {
  const float slack =
      (x_norm * weight_norm + __builtin_fabsf(offset)) * ((additions + 128) * 0x1p-23f) + kAbsoluteSlack;
  return {dot + offset - slack, dot + offset + slack};
}

}  // namespace trajkern
