// Seeded awkward data, of the kinds in tests/ops/oracles.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/values.h"

namespace trajkern::cpu::test {

// Its memory has exactly its size, so that AddressSanitizer sees any read past the end.
class Matrix {
 public:
  Matrix(int64_t rows, int width, bool wide = false)
      : rows(rows), width(width), floats_(wide ? 0 : rows * width), doubles_(wide ? rows * width : 0) {}

  bool wide() const { return !doubles_.empty(); }
  const float* floats() const { return floats_.data(); }
  Values values() const { return wide() ? Values{doubles_.data(), true} : Values{floats(), false}; }
  double operator()(int64_t row, int i) const { return values()[row * width + i]; }
  void set(int64_t row, int i, double value) {
    if (wide()) doubles_[row * width + i] = value;
    if (!wide()) floats_[row * width + i] = value;
  }

  Matrix slice(int64_t first, int64_t count) const;
  Matrix mean() const;

  const int64_t rows;
  const int width;

 private:
  std::vector<float> floats_;
  std::vector<double> doubles_;
};

// Unlike the standard distributions, it gives the same numbers with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  uint64_t bits();
  double normal();  // nearly: a sum of four uniform numbers
  Matrix normal(int64_t rows, int width, double scale);

 private:
  uint64_t state_;
};

enum Kind {
  kNormal,
  kClustered,  // row i is in cluster i % kClusters, and the first axes carry most of the variance
  kFarFromOrigin,
  kNearlyEqual,
  kTwoTightGroups,
  kHeavyTails,
  kMixedNorms,
  kFewValues,
  kTiny,
  kHuge,
  kFloat64,  // differences that float32 would lose
  kKinds
};
constexpr int kClusters = 12;

Matrix draw(Kind kind, int64_t rows, int width);

// Such as "heavy tails 100 45 7", to name a case.
std::string describe(Kind kind, std::initializer_list<int64_t> sizes);

}  // namespace trajkern::cpu::test
