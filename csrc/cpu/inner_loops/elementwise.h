// The steps before and after a product, and distances by direct differences.
#pragma once

namespace trajkern::cpu {
namespace {

using Doubles = double __attribute__((vector_size(8 * kLanes)));

// Calls use(gaps), where gaps(i) is the vector of a - b from element i on, in the form that suits the two dtypes.
template <class Use>
TRAJKERN_INLINE auto with_gaps(Values a, Values b, Use use) {
  if (!a.wide && !b.wide) return use([=](int i) { return load(a.floats() + i) - load(b.floats() + i); });
  return use([=](int i) {
    Doubles wide[2];
    for (int side = 0; side < 2; ++side) {
      const Values values = side ? b : a;
      if (values.wide) __builtin_memcpy(&wide[side], values.doubles() + i, sizeof(Doubles));
      if (!values.wide) wide[side] = __builtin_convertvector(load(values.floats() + i), Doubles);
    }
    return __builtin_convertvector(wide[0] - wide[1], Floats);
  });
}

void subtract(Values a, Values b, int count, float* out) {
  const int whole = count - count % kLanes;
  with_gaps(a, b, [&](auto gaps) {
    for (int i = 0; i < whole; i += kLanes) store(out + i, gaps(i));
  });
  for (int i = whole; i < count; ++i) out[i] = difference(a, b, i);
}

void add_scaled(const float* values, float scale, int count, float* sums) {
  for (int i = 0; i < count; ++i) sums[i] += scale * values[i];
}

void row_means(const float* values, int64_t rows, int64_t width, float* means) {
  const int64_t whole = width - width % kLanes;
  const Ints is_rest = lane_indices() >= static_cast<int>(kLanes - width % kLanes);
  for (int64_t row = 0; row < rows; ++row, values += width) {
    Floats sums = {};
    if (whole) sums = is_rest ? load(values + width - kLanes) : sums;
    for (int64_t first = 0; first < whole; first += 64 * kLanes) {  // short sums round less
      Floats part = {};
      for (int64_t i = first; i < lesser(whole, first + 64 * kLanes); i += kLanes) part += load(values + i);
      sums += part;
    }
    float total = reduce(sums, kSum);
    for (int i = 0; !whole && i < width; ++i) total += values[i];
    means[row] = total / width;
  }
}

double add_roots(const float* values, int count, float* sums) {
  double total = 0;
  int i = 0;
  while (i + kLanes <= count) {
    Floats sizes = {};
    for (const int end = lesser(count, i + 64 * kLanes); i + kLanes <= end; i += kLanes) {  // short sums round less
      const Floats x = load(values + i);
      sizes += magnitude(x);
      store(sums + i, load(sums + i) + Floats(Words(square_root(magnitude(x))) | (Words(x) & 0x80000000u)));
    }
    total += reduce(sizes, kSum);
  }
  for (; i < count; ++i) {
    const float size = __builtin_fabsf(values[i]);
    total += size;
    sums[i] += __builtin_copysignf(__builtin_sqrtf(size), values[i]);
  }
  return total;
}

// No float32 sum has more than 64 terms, so the relative error stays under 5e-6 at any length.
template <class Vector, class Scalar>
TRAJKERN_INLINE float add_squares(int count, Vector vector_at, Scalar scalar_at) {
  constexpr int kChains = 4, kStep = kChains * kLanes;
  double total = 0;
  int i = 0;
  while (i + kLanes <= count) {
    const int end = lesser(count, i + 60 * kStep);
    Floats sums[kChains] = {};
    for (; i + kStep <= end; i += kStep) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) {
        const Floats values = vector_at(i + chain * kLanes);
        sums[chain] = multiply_add(values, values, sums[chain]);
      }
    }
    for (; i + kLanes <= end; i += kLanes) {
      const Floats values = vector_at(i);
      sums[0] = multiply_add(values, values, sums[0]);
    }
    total += reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), kSum);
  }
  for (; i < count; ++i) {
    const double value = scalar_at(i);
    total += value * value;
  }
  return static_cast<float>(total);
}

float distance(Values a, Values b, int count) {
  return with_gaps(a, b,
                   [&](auto gaps) { return add_squares(count, gaps, [&](int i) { return difference(a, b, i); }); });
}

float sum_squares(const float* values, const float* scale, int count) {
  if (!scale) return add_squares(count, [=](int i) { return load(values + i); }, [=](int i) { return values[i]; });
  return add_squares(
      count, [=](int i) { return load(values + i) * load(scale + i); }, [=](int i) { return values[i] * scale[i]; });
}

template <class... Rest>
TRAJKERN_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return multiply_add(x, polynomial(x, rest...), splat(constant));
  }
}

// 2^x for x <= 0: the integer part goes to the exponent, and the rest to a Taylor series. It stops falling at 2^-100,
// which keeps later products clear of the slow subnormal range.
TRAJKERN_INLINE Floats power_of_two(Floats x) {
  x = x > -100 ? x : splat(-100.f);
  const Floats rounded = x + kRounder;
  const Floats series = polynomial((x - (rounded - kRounder)) * 0.69314718f, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24,
                                   1.f / 120, 1.f / 720, 1.f / 5040);
  return Floats(Words(series) + (Words(rounded) << 23));
}

// x * Phi(x), with Phi from formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7 of it.
void gelu(const float* values, const float* bias, float* activations) {
  for (int i = 0; i < kPanel; i += kLanes) {
    const Floats x = load(values + i) + load(bias + i);
    const Floats t = 1 / polynomial(magnitude(x), 1.f, 0.3275911f * 0.70710678f);
    const Floats series = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
    const Floats tail = 0.5f * series * power_of_two(x * x * -0.72134752f);
    store(activations + i, x * (x < 0 ? tail : 1 - tail));
  }
}

float squared_error(const float* predictions, const float* bias, const float* targets, const float* scale) {
  Floats sums = {};
  for (int i = 0; i < kPanel; i += kLanes) {
    const Floats error = (load(targets + i) - (load(predictions + i) + load(bias + i))) * load(scale + i);
    sums = multiply_add(error, error, sums);
  }
  return reduce(sums, kSum);
}

#ifdef TRAJKERN_HAS_BFLOAT16
void to_bfloat16(const float* values, int count, Word* pairs) {
  for (int i = 0; i < count; i += kLanes) store(pairs + i / 2, round_to_bfloat16(load(values + i)));
}
#endif

}  // namespace
}  // namespace trajkern::cpu
