#include "data.h"

#include <cmath>

namespace trajkern::cpu::test {

Matrix Matrix::slice(int64_t first, int64_t count) const {
  Matrix part(count, width, wide());
  for (int64_t row = 0; row < count; ++row) {
    for (int i = 0; i < width; ++i) part.set(row, i, (*this)(first + row, i));
  }
  return part;
}

Matrix Matrix::mean() const {
  Matrix result(1, width, wide());
  for (int i = 0; i < width; ++i) {
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += (*this)(row, i);
    result.set(0, i, sum / rows);
  }
  return result;
}

// SplitMix64.
uint64_t Random::bits() {
  uint64_t z = state_ += 0x9E3779B97F4A7C15u;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
  z = (z ^ z >> 27) * 0x94D049BB133111EBu;
  return z ^ z >> 31;
}

double Random::normal() {
  const uint64_t z = bits();
  const int sum = (z & 0xffff) + (z >> 16 & 0xffff) + (z >> 32 & 0xffff) + (z >> 48);
  return (sum - 2 * 0xffff + 0.5) / 37837;
}

Matrix Random::normal(int64_t rows, int width, double scale) {
  Matrix matrix(rows, width);
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i) matrix.set(row, i, scale * normal());
  }
  return matrix;
}

Matrix draw(Kind kind, int64_t rows, int width) {
  Random random(kind);
  const Matrix centres = random.normal(kClusters, width, 1), exponents = random.normal(rows, 1, 2);
  const auto value = [&](int64_t row, int i, double noise) {
    switch (kind) {
      case kClustered:
        return (centres(row % kClusters, i) + 0.5 * noise) / (i + 1);
      case kFarFromOrigin:
        return 1e4 + noise;
      case kNearlyEqual:
        return centres(0, i) + 1e-5 * noise;
      case kTwoTightGroups:
        return 100 * (row % 2) + 1e-3 * noise;
      case kHeavyTails:
        return noise / std::fmax(std::abs(random.normal()), 1e-4);
      case kMixedNorms:
        return noise * std::pow(10, exponents(row, 0));
      case kFewValues:
        return noise > 0.5 ? 1. : 0.;
      case kTiny:
        return 1e-17 * noise;
      case kHuge:
        return 1e17 * noise;
      case kFloat64:
        return 1e9 + noise;
      default:
        return noise;
    }
  };
  Matrix matrix(rows, width, kind == kFloat64);
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i) matrix.set(row, i, value(row, i, random.normal()));
  }
  return matrix;
}

std::string describe(Kind kind, std::initializer_list<int64_t> sizes) {
  static const char* const names[kKinds] = {"normal",       "clustered",        "far from the origin",
                                            "nearly equal", "two tight groups", "heavy tails",
                                            "mixed norms",  "few values",       "tiny",
                                            "huge",         "float64"};
  std::string text = names[kind];
  for (const int64_t size : sizes) text.append(" ").append(std::to_string(size));
  return text;
}

}  // namespace trajkern::cpu::test
