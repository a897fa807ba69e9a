// 64-bit NEON, with its dot product where the build enables it. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#define TRAJKERN_LANES 4
#include "cpu/simd/vectors.h"

namespace trajkern::cpu {
namespace {

constexpr int kFloatRows = 6, kCodeRows = 4, kSumVectors = 24;
constexpr int kQueryLevels = 127;
constexpr int kSeenBias = 0;  // both sides are signed here, so the bias is taken off

TRAJKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TRAJKERN_INLINE Floats square_root(Floats v) { return vsqrtq_f32(v); }
TRAJKERN_INLINE uint32_t not_greater(Floats a, Floats b) { return vaddvq_s32(~(a > b) & Ints{1, 2, 4, 8}); }

TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  const int8x16_t a = int8x16_t(bank ^ 0x80808080u), b = int8x16_t(query);
#ifdef __ARM_FEATURE_DOTPROD
  return Words(vdotq_s32(int32x4_t(sums), a, b));
#else
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return Words(vpadalq_s16(int32x4_t(sums), pairs));
#endif
}

}  // namespace
}  // namespace trajkern::cpu
