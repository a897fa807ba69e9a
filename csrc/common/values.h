// What the CPU and CUDA kernels share: a view of caller data, and integer helpers.
#pragma once

#include <cstdint>

// Always inlined, so that no copy compiled for one instruction set can be linked into another's code.
#ifdef __CUDACC__
#define TRAJKERN_INLINE __host__ __device__ __forceinline__
#else
#define TRAJKERN_INLINE inline __attribute__((always_inline))
#endif

namespace trajkern {

// Dense float32 or float64 data. Differences are taken before narrowing, so float64 loses nothing far from the origin.
struct Values {
  const void* data;
  bool wide;

  TRAJKERN_INLINE const float* floats() const { return static_cast<const float*>(data); }
  TRAJKERN_INLINE const double* doubles() const { return static_cast<const double*>(data); }
  TRAJKERN_INLINE double operator[](int64_t i) const { return wide ? doubles()[i] : floats()[i]; }
  TRAJKERN_INLINE Values operator+(int64_t offset) const {
    return {static_cast<const char*>(data) + offset * (wide ? 8 : 4), wide};
  }
};

TRAJKERN_INLINE float difference(Values a, Values b, int64_t i) {
  return a.wide || b.wide ? static_cast<float>(a[i] - b[i]) : a.floats()[i] - b.floats()[i];
}

TRAJKERN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TRAJKERN_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
TRAJKERN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TRAJKERN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

}  // namespace trajkern
