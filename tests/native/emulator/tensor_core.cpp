// mma.sync, from the PTX manual's sections on the fragments of m16n8k32 (int8) and m16n8k8 (tf32).
//
// Both shapes take 8 words from each row of A and each column of B. With g = lane / 4 and t = lane % 4, a lane holds:
//   a0: row g, word t        a1: row g + 8, word t        a2: row g, word t + 4        a3: row g + 8, word t + 4
//   b0: column g, word t     b1: column g, word t + 4
//   c0, c1: row g, columns 2t and 2t + 1                  c2, c3: row g + 8, the same columns
#include <cmath>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

template <class Sum, class Multiply>
Sum dot(const LaneData* lanes, int result, Multiply multiply) {
  const int lane = threadIdx.x % 32, row = lane / 4 + 8 * (result / 2), column = 2 * (lane % 4) + result % 2;
  Sum sum = 0;
  for (int word = 0; word < 8; ++word) {
    sum += multiply(lanes[4 * (row % 8) + word % 4].words[row / 8 + 2 * (word / 4)],
                    lanes[4 * column + word % 4].words[4 + word / 4]);
  }
  return sum;
}

double tf32(uint32_t bits) {
  float value;
  bits &= 0xffffe000u;
  std::memcpy(&value, &bits, 4);
  return value;
}

}  // namespace

void mma_int8(int (&c)[4], const LaneData& fragments) {
  const LaneData* lanes = exchange(fragments);
  for (int i = 0; i < 4; ++i) {
    c[i] += dot<int>(lanes, i, [](uint32_t a, uint32_t b) {
      int sum = 0;
      for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
      return sum;
    });
  }
}

void mma_tf32(float (&c)[4], const LaneData& fragments) {
  const LaneData* lanes = exchange(fragments);
  for (int i = 0; i < 4; ++i) {
    const double exact = c[i] + dot<double>(lanes, i, [](uint32_t a, uint32_t b) { return tf32(a) * tf32(b); });
    // The manual leaves the rounding open; truncation is the least accurate choice.
    c[i] = static_cast<float>(exact);
    if (std::isfinite(c[i]) && std::fabs(c[i]) > std::fabs(exact)) c[i] = std::nextafter(c[i], 0.f);
  }
}

}  // namespace emulator
