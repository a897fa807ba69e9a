// mma.sync, from the PTX manual's sections on the fragments of m16n8k32 and m8n8k16 (int8), and m16n8k8 (tf32).
//
// The m16 shapes take 8 words from each row of A and each column of B. With g = lane / 4 and t = lane % 4, a lane
// holds:
//   a0: row g, word t        a1: row g + 8, word t        a2: row g, word t + 4        a3: row g + 8, word t + 4
//   b0: column g, word t     b1: column g, word t + 4
//   c0, c1: row g, columns 2t and 2t + 1                  c2, c3: row g + 8, the same columns
// m8n8k16 takes 4 words, and has only a0, b0, c0 and c1.
#include <cmath>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

// Unpacks both operands, and calls add(c, dot product) on each word of C.
template <int Rows, int Words, class Element, int PerWord, class Sum, class Unpack, class Add>
void multiply(LaneData* lanes, Unpack unpack, Add add) {
  Element a[Rows][Words * PerWord], b[8][Words * PerWord];
  for (int word = 0; word < Words; ++word) {
    for (int row = 0; row < Rows; ++row) {
      unpack(lanes[4 * (row % 8) + word % 4].words[row / 8 + 2 * (word / 4)], &a[row][word * PerWord]);
    }
    for (int column = 0; column < 8; ++column) {
      unpack(lanes[4 * column + word % 4].words[4 + word / 4], &b[column][word * PerWord]);
    }
  }
  for (int row = 0; row < Rows; ++row) {
    for (int column = 0; column < 8; ++column) {
      Sum sum = 0;
      for (int i = 0; i < Words * PerWord; ++i) sum += a[row][i] * b[column][i];
      add(lanes[4 * (row % 8) + column / 2].words[6 + 2 * (row / 8) + column % 2], sum);
    }
  }
}

template <int Rows, int Words>
void multiply_int8(LaneData* lanes) {
  multiply<Rows, Words, int16_t, 4, int>(
      lanes,
      [](uint32_t word, int16_t* values) {
        for (int i = 0; i < 4; ++i) values[i] = int8_t(word >> 8 * i);
      },
      [](uint32_t& c, int dot) { c += dot; });
}

float as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

}  // namespace

void mma_int8_narrow(LaneData* lanes) { multiply_int8<8, 4>(lanes); }
void mma_int8(LaneData* lanes) { multiply_int8<16, 8>(lanes); }

void mma_tf32(LaneData* lanes) {
  multiply<16, 8, double, 1, double>(
      lanes, [](uint32_t word, double* value) { *value = as_float(word & 0xffffe000u); },
      [](uint32_t& c, double dot) {
        const double exact = as_float(c) + dot;
        const float rounded = static_cast<float>(exact);
        std::memcpy(&c, &rounded, 4);
        // The manual leaves the rounding open; truncation is the least accurate choice.
        c -= std::isfinite(rounded) & (std::fabs(rounded) > std::fabs(exact));
      });
}

}  // namespace emulator
