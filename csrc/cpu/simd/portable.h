// Any processor. The other headers here give the same names their own instructions.
#pragma once

#define TRAJKERN_LANES 4
#include "cpu/simd/vectors.h"

namespace trajkern::cpu {
namespace {

// How many rows of a tile are multiplied at once, and how many vectors of sums fit the registers.
constexpr int kFloatRows = 4, kCodeRows = 2, kSumVectors = 8;
constexpr int kQueryLevels = 63;  // so that two products fit 16 bits
// What `add_code_products` sees added to each of the bank's codes.
constexpr int kSeenBias = kCodeBias;

TRAJKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TRAJKERN_INLINE Floats square_root(Floats v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Each lane gains the dot product of its four bank codes and its four query codes, modulo 2^32.
TRAJKERN_INLINE Words add_code_products(Words sums, Words bank, Words query) {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  const Shorts even = Shorts(bank & 0x00ff00ffu) * (Shorts((query << 8) & 0xff00ff00u) >> 8);
  const Words pairs = Words(even + Shorts((bank >> 8) & 0x00ff00ffu) * (Shorts(query) >> 8));
  return sums + Words((Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16));
}

// A bit for each lane in which a > b is false, as it is for NaN.
TRAJKERN_INLINE uint32_t not_greater(Floats a, Floats b) { return reduce(~(a > b) & Ints{1, 2, 4, 8}, kSum); }

}  // namespace
}  // namespace trajkern::cpu
