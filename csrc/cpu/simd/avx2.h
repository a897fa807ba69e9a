// AVX2 with FMA, and with AVX-VNNI where the build enables it. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define TRAJKERN_LANES 8
#include "cpu/simd/vectors.h"

namespace trajkern::cpu {
namespace {

constexpr int kFloatRows = 6, kSumVectors = 12;
constexpr int kSeenBias = kCodeBias;

TRAJKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TRAJKERN_INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }
TRAJKERN_INLINE uint32_t not_greater(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGT_UQ));
}

#ifdef __AVXVNNI__
constexpr int kCodeRows = 6, kQueryLevels = 127;

TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bank), "x"(query));
  return sums;
}
#else
constexpr int kCodeRows = 4, kQueryLevels = 63;  // so that maddubs cannot saturate

TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  return sums + Words(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(bank), __m256i(query)), _mm256_set1_epi16(1)));
}

#define TRAJKERN_HAS_PAIR_PRODUCTS

// Each 16-bit half of the two sums gains the dot product of its two codes, modulo 2^16. It is assembly because GCC
// reorders the additions until it runs out of registers, and because this order shares Zen's pipes best.
TRAJKERN_INLINE void add_pair_products(Words& left_sums, Words& right_sums, Words left, Words right, Words query) {
  Words product;
  asm volatile("vpmaddubsw %3, %4, %2\n vpmaddubsw %3, %5, %3\n vpaddw %2, %0, %0\n vpaddw %3, %1, %1"
               : "+x"(left_sums), "+x"(right_sums), "=&x"(product), "+&x"(query)
               : "x"(left), "x"(right));
}

// The sum of each word's two signed halves.
TRAJKERN_INLINE Words add_halves(Words pairs) { return Words(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1))); }
#endif

}  // namespace
}  // namespace trajkern::cpu
