// A formula is a straight-line program that runs once for each row of a batch, on vectors of float64.
// trajkern/ops/formula traces it from torch code, and twin.py there says what each operation computes.
#pragma once

#include <math.h>
#include <string.h>

#include "common/values.h"

namespace trajkern::formula {

// In the order of `Operation` in program.py. Those up to kRound work on each element, and broadcast a width of 1.
enum Operation : int32_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kAtMost,
  kFiniteOr,
  kAbs,
  kSqrt,
  kLog,
  kLog1p,
  kExp,
  kRound,
  kSum,
  kLargest,
  kTop,
  kCountAtMost,
  kSlice,
  kJoin,
  kLoad,
  kGather,
  kStore,
};

// A vector in the row's scratch memory or, if `offset` is negative, at ~offset among the constants.
struct Operand {
  int32_t offset, width;
};

struct Instruction {
  int32_t operation;
  int32_t index;  // of the array for a load, a gather or a store, and of the first element for a slice
  Operand out, a, b;
};

struct Program {
  const Instruction* code;
  int length;
  const double* constants;
  int scratch_size;
};

// In the order of `DTYPES` in program.py.
enum Type : int32_t { kFloat32, kFloat64, kInt64, kBool };

// An input or an output, with a row for each row of the batch, or a table to gather from.
struct Array {
  void* data;
  int64_t rows, pitch;
  int32_t type;
};

TRAJKERN_INLINE double element(int operation, double a, double b) {
  switch (operation) {
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return a * b;
    case kDivide:
      return a / b;
    case kMinimum:
      return a < b || a != a ? a : b;
    case kMaximum:
      return a > b || a != a ? a : b;
    case kAtMost:
      return a <= b;
    case kFiniteOr:
      return a - a == 0 ? a : b;
    case kAbs:
      return fabs(a);
    case kSqrt:
      return sqrt(a);
    case kLog:
      return log(a);
    case kLog1p:
      return log1p(a);
    case kExp:
      return exp(a);
    default:
      return static_cast<float>(a);
  }
}

// These two copy the elements `first`, `first + step` and so on, so that a block of threads can share a row.
TRAJKERN_INLINE void load(const Array& array, double row, double* out, int width, int first, int step) {
  if (!(row >= 0 && row < array.rows)) {
    for (int i = first; i < width; i += step) out[i] = kNan;
    return;
  }
  const auto copy = [&](const auto* source) {
    source += static_cast<int64_t>(row) * array.pitch;
    for (int i = first; i < width; i += step) out[i] = source[i];
  };
  if (array.type == kFloat32) copy(static_cast<const float*>(array.data));
  if (array.type == kFloat64) copy(static_cast<const double*>(array.data));
  if (array.type == kInt64) copy(static_cast<const int64_t*>(array.data));
  if (array.type == kBool) copy(static_cast<const uint8_t*>(array.data));
}

TRAJKERN_INLINE void store(const Array& array, int64_t row, const double* a, int width, int first, int step) {
  const auto copy = [&](auto* target, auto convert) {
    for (int i = first; i < width; i += step) target[row * array.pitch + i] = convert(a[i]);
  };
  if (array.type == kFloat32) copy(static_cast<float*>(array.data), [](double x) { return static_cast<float>(x); });
  if (array.type == kFloat64) copy(static_cast<double*>(array.data), [](double x) { return x; });
  if (array.type == kInt64) {
    copy(static_cast<int64_t*>(array.data), [](double x) { return fabs(x) < 0x1p63 ? static_cast<int64_t>(x) : 0; });
  }
  if (array.type == kBool) copy(static_cast<uint8_t*>(array.data), [](double x) { return x != 0; });
}

TRAJKERN_INLINE int count_at_most(const double* ascending, int width, double value) {
  int low = 0;
  for (int high = width; low < high;) {
    const int middle = low + (high - low) / 2;
    if (ascending[middle] > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Flipping these bits orders floats from the largest down, as unsigned integers. Flipping again undoes it.
TRAJKERN_INLINE uint32_t flipped(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }

// A NaN comes first, as in torch.topk.
TRAJKERN_INLINE uint32_t descending_key(double value) {
  const float narrow = static_cast<float>(value);
  uint32_t bits;
  memcpy(&bits, &narrow, sizeof bits);
  return value != value ? 0 : flipped(bits);
}

TRAJKERN_INLINE double value_of_key(uint32_t key) {
  const uint32_t bits = flipped(key);
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace trajkern::formula
