// What every instruction set's header builds on: the compiler's vector types, at a width of TRAJKERN_LANES.
//
// All of simd/ and inner_loops/ is compiled once for each instruction set. It has internal linkage and calls nothing
// from the standard library, or the linker could give one instruction set another's copy of a function.
#pragma once

#include <utility>

#include "cpu/target.h"

namespace trajkern::cpu {
namespace {

constexpr int kLanes = TRAJKERN_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <class T = Floats>
TRAJKERN_INLINE T load(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
TRAJKERN_INLINE void store(void* address, T value) {
  __builtin_memcpy(address, &value, sizeof(T));
}

// Keeps the compiler from loading a value again for each use.
TRAJKERN_INLINE Floats in_register(Floats v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

// Far enough to cover the latency of main memory. The address is an integer, since it may be past the array's end.
TRAJKERN_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 4096));
}

// Subtracting zero changes no value, not even a negative zero, so this compiles to a broadcast alone.
template <class Vector = Floats, class T>
TRAJKERN_INLINE Vector splat(T value) {
  return value - Vector{};
}

// Exchanges the lanes whose indices differ in the bit `Step`.
template <int Step, class Vector, int... Lane>
TRAJKERN_INLINE Vector swap_lanes(Vector v, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Step)...);
#else
  return __builtin_shuffle(v, Ints{(Lane ^ Step)...});
#endif
}

template <int Step, class Vector>
TRAJKERN_INLINE Vector swap_lanes(Vector v) {
  return swap_lanes<Step>(v, std::make_integer_sequence<int, kLanes>{});
}

template <int... Lane>
TRAJKERN_INLINE Ints lane_indices(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

TRAJKERN_INLINE Ints lane_indices() { return lane_indices(std::make_integer_sequence<int, kLanes>{}); }

template <int Step = kLanes / 2, class Vector, class Op>
TRAJKERN_INLINE auto reduce(Vector v, Op op) {
  if constexpr (Step == 0) {
    return v[0];
  } else {
    return reduce<Step / 2>(op(v, swap_lanes<Step>(v)), op);
  }
}

constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kMin = [](auto a, auto b) { return b < a ? b : a; };
constexpr auto kMax = [](auto a, auto b) { return a < b ? b : a; };

TRAJKERN_INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7fffffffu); }

// Adding this rounds a float of less than 2^22 to an integer, which is then in its low bits.
constexpr float kRounder = 0x1.8p23f;

}  // namespace
}  // namespace trajkern::cpu
