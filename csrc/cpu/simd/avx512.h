// AVX-512, with VNNI and BF16 where the build enables them. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define TRAJKERN_LANES 16
#include "cpu/simd/vectors.h"

namespace trajkern::cpu {
namespace {

constexpr int kFloatRows = 12, kCodeRows = 12, kSumVectors = 24;
constexpr int kSeenBias = kCodeBias;

TRAJKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The unmasked form makes GCC 12 warn of an undefined vector.
TRAJKERN_INLINE Floats square_root(Floats v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
TRAJKERN_INLINE uint32_t not_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_NGT_UQ); }

// The dot products are assembly because GCC copies the sums on every step when it is given the intrinsics.
#ifdef __AVX512VNNI__
constexpr int kQueryLevels = 127;

TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bank), "v"(query));
  return sums;
}
#else
constexpr int kQueryLevels = 63;  // so that maddubs cannot saturate

TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  return sums + Words(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(bank), __m512i(query)), _mm512_set1_epi16(1)));
}
#endif

#ifdef __AVX512BF16__
#define TRAJKERN_HAS_BFLOAT16

TRAJKERN_INLINE Floats add_bfloat16_products(Floats sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

TRAJKERN_INLINE auto round_to_bfloat16(Floats values) { return _mm512_cvtneps_pbh(values); }
#endif

}  // namespace
}  // namespace trajkern::cpu
