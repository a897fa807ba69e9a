// Rotates a vector, to even out its entries, and rounds it to 8 bits.
#pragma once

#include "cpu/inner_loops/elementwise.h"

namespace trajkern::cpu {
namespace {

template <int Step = 1>
TRAJKERN_INLINE Floats hadamard_within(Floats v) {
  if constexpr (Step == kLanes) {
    return v;
  } else {
    const Floats signs = (lane_indices() & Step) != 0 ? splat(-1.f) : splat(1.f);
    return hadamard_within<2 * Step>(multiply_add(v, signs, swap_lanes<Step>(v)));
  }
}

// Working out an entry's sign costs more than the rest of its rotation, so the first ones are looked up.
struct SignTable {
  static constexpr int kSize = 1024;
  uint32_t bits[2][kSize] = {};

  constexpr SignTable() {
    for (uint32_t i = 0; i < kSize; ++i) bits[0][i] = sign_flip(0, i), bits[1][i] = sign_flip(1, i);
  }
};
alignas(64) constexpr SignTable kSigns;

// Takes `Count` vectors that are `stride` apart through log2(Count) steps of the transform, in registers.
template <int Count, class Read>
TRAJKERN_INLINE void hadamard_across(float* values, int size, int stride, Read read) {
  for (int block = 0; block < size; block += Count * stride) {
    for (int first = block; first < block + stride; first += kLanes) {
      Floats v[Count];
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) v[i] = read(first + i * stride);
#pragma GCC unroll 3
      for (int step = 1; step < Count; step *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) {
          if (i & step) continue;
          const Floats a = v[i], b = v[i + step];
          v[i] = a + b, v[i + step] = a - b;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) store(values + first + i * stride, v[i]);
    }
  }
}

// Takes as many steps at once as fit, and returns the stride of the next.
template <int Count = 8, class Read>
TRAJKERN_INLINE int hadamard_steps(float* values, int size, int stride, Read read) {
  if constexpr (Count > 1) {
    if (Count * stride > size) return hadamard_steps<Count / 2>(values, size, stride, read);
  }
  hadamard_across<Count>(values, size, stride, read);
  return Count * stride;
}

void rotate(float* values, int count) {
  const int size = hadamard_size(count);
  const Floats gain = splat(1 / __builtin_sqrtf(static_cast<float>(size)));
  for (int pass = 0; pass < 2; ++pass) {
    float* part = values + pass * (count - size);
    int stride = hadamard_steps(part, size, kLanes, [=](int i) {
      const Words signs =
          i < SignTable::kSize ? load<Words>(&kSigns.bits[pass][i]) : sign_flip(pass, Words(lane_indices() + i));
      return hadamard_within(load(part + i) * Floats(Words(gain) | signs));
    });
    while (stride < size) stride = hadamard_steps(part, size, stride, [=](int i) { return load(part + i); });
  }
}

// Without AVX-512, compilers convert a vector to bytes a lane at a time.
TRAJKERN_INLINE void store_bytes(int8_t* bytes, Ints values) {
  if constexpr (kLanes == 16) {
    store(bytes, __builtin_convertvector(values, Bytes));
  } else {
    Words words = (Words(values) & 0xffu) << Words(lane_indices() % 4 * 8);
    words |= swap_lanes<1>(words);
    words |= swap_lanes<2>(words);
    for (int lane = 0; lane < kLanes; lane += 4) store(bytes + lane, uint32_t{words[lane]});
  }
}

CodeStats<float> encode(float* values, int count, int levels, int8_t* codes, int32_t* code_sum) {
  if (count > 0) rotate(values, count);
  const float norm2 = sum_squares(values, nullptr, count);
  *code_sum = 0;
  if (!is_codable(norm2)) {
    for (int i = 0; i < count; ++i) codes[i] = 0;
    return code_stats(norm2, 0, 0);
  }
  Floats largest = {};
  for (int i = 0; i < count; i += kLanes) largest = kMax(largest, magnitude(load(values + i)));
  const float scale = reduce(largest, kMax) / levels, inverse = 1 / scale;

  Ints sums = {};
  const auto round_and_miss = [&](int i) {
    const Floats exact = load(values + i), rounded = (exact * inverse + kRounder) - kRounder;
    const Ints code = __builtin_convertvector(rounded, Ints);
    store_bytes(codes + i, code);
    sums += code;
    return exact - rounded * scale;
  };
  const float error2 = add_squares(count, round_and_miss, [](int) { return 0.f; });
  *code_sum = reduce(sums, kSum);
  return code_stats(norm2, scale, error2);
}

}  // namespace
}  // namespace trajkern::cpu
