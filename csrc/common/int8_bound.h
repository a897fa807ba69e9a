// The interval that an int8 dot product gives for a squared distance. docs/methods/kernels.md has the proof.
#pragma once

#include "common/values.h"

namespace trajkern {

// Covers every float32 rounding on the way, those of the rotation and of the re-ranked distance included.
constexpr float kRelativeSlack = 1e-4f;
// Covers underflow.
constexpr float kAbsoluteSlack = 1e-30f;
// Outside this range of squared norms a vector gets zero codes, and an error as large as itself.
constexpr float kLeastCodedNorm2 = 1e-30f, kGreatestCodedNorm2 = 1e36f;

// Describes v = scale * codes + e, for a centred and rotated vector v. T is float, or a SIMD vector of them.
template <class T>
struct alignas(16) CodeStats {
  T norm2;  // |v|^2
  T scale;
  T error;  // at least |e|
  T reach;  // at least |v| + |e|
};

TRAJKERN_INLINE bool is_codable(float norm2) { return norm2 > kLeastCodedNorm2 && norm2 < kGreatestCodedNorm2; }

TRAJKERN_INLINE CodeStats<float> code_stats(float norm2, float scale, float error2) {
  if (!is_codable(norm2)) {
    const float reach = norm2 <= kLeastCodedNorm2 ? 2e-15f : kInfinity;
    return {0, 0, reach, reach};
  }
  const float error = __builtin_sqrtf(error2) * (1 + kRelativeSlack) + 1e-17f;
  return {norm2, scale, error, __builtin_sqrtf(norm2) * (1 + kRelativeSlack) + error};
}

template <class T>
struct Interval {
  T lower, upper;
};

template <class T>
TRAJKERN_INLINE Interval<T> distance_interval(const CodeStats<float>& query, const CodeStats<T>& row, T dot) {
  const T norms = row.norm2 + query.norm2;
  const T estimate = norms - row.scale * (2 * query.scale) * dot;
  const T slack = row.error * (2 * query.reach) + row.reach * (2 * query.error) + norms * kRelativeSlack;
  return {estimate - slack - kAbsoluteSlack, estimate + slack + kAbsoluteSlack};
}

// The rotation is two Walsh-Hadamard transforms with random signs, over the first and the last `hadamard_size` entries.
TRAJKERN_INLINE int hadamard_size(int padded_width) {
  int size = 1;
  while (2 * size <= padded_width) size *= 2;
  return size;
}

// The sign bit that entry i is given, for a uint32_t or a SIMD vector of them.
template <class T>
TRAJKERN_INLINE constexpr T sign_flip(uint32_t pass, T i) {
  T hash = (2u * i + pass + 1u) * 0x9E3779B1u;
  hash = (hash ^ (hash >> 15)) * 0x85EBCA6Bu;
  return ((hash ^ (hash >> 13)) * 0xC2B2AE35u) & 0x80000000u;
}

}  // namespace trajkern
