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

void rotate(float* values, int count) {
  const int size = hadamard_size(count);
  const Floats gain = splat(1 / __builtin_sqrtf(static_cast<float>(size)));
  for (int pass = 0; pass < 2; ++pass) {
    float* part = values + pass * (count - size);
    for (int i = 0; i < size; i += kLanes) {
      const Floats signed_gain = Floats(Words(gain) | sign_flip(pass, Words(lane_indices() + i)));
      store(part + i, hadamard_within(load(part + i) * signed_gain));
    }
    for (int stride = kLanes; stride < size; stride *= 2) {
      for (int pair = 0; pair < size / 2; pair += kLanes) {
        float* first = part + 2 * pair - (pair & (stride - 1));
        const Floats a = load(first), b = load(first + stride);
        store(first, a + b), store(first + stride, a - b);
      }
    }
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
    store(codes + i, __builtin_convertvector(code, Bytes));
    sums += code;
    return exact - rounded * scale;
  };
  const float error2 = add_squares(count, round_and_miss, [](int) { return 0.f; });
  *code_sum = reduce(sums, kSum);
  return code_stats(norm2, scale, error2);
}

}  // namespace
}  // namespace trajkern::cpu
