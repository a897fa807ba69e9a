// Counts comparisons for each target, and reports the ones that fail.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "cpu/target.h"

namespace trajkern::cpu::test {

class Checker {
 public:
  explicit Checker(const Target& target) : target(target) {}

  void that(bool holds, const char* claim) {
    ++checks;
    if (!holds && ++failures <= kMostReports) std::printf("FAILED %s, %s: %s\n", target.name, context.c_str(), claim);
  }

  void near(double actual, double expected, double tolerance, const char* what) {
    const double error = actual == expected ? 0 : std::abs(actual - expected) / expected;
    if (error > worst_error) worst_error = error;
    that(error <= tolerance, what);
    if (!(error <= tolerance) && failures <= kMostReports) std::printf("  %.9g, not %.9g\n", actual, expected);
  }

  // Whether `part` is the stretch of `whole` from `first` on, bit for bit.
  template <class T>
  void same(const std::vector<T>& part, const std::vector<T>& whole, int64_t first, const char* claim) {
    that(!std::memcmp(part.data(), whole.data() + first, part.size() * sizeof(T)), claim);
  }

  const Target& target;
  std::string context;  // names the case in reports
  int64_t checks = 0, failures = 0;
  double worst_error = 0;

 private:
  static constexpr int kMostReports = 10;
};

// One for each target, so that a case's float64 answer is computed once for all of them.
using Checkers = std::vector<Checker>;

void test_knn(Checkers& checkers);
void test_linear_surprise(Checkers& checkers);
void test_fold_roots(Checkers& checkers);
void test_mahalanobis(Checkers& checkers);
void test_surprise(Checkers& checkers);
void test_surprise_in_bfloat16(Checkers& checkers);

}  // namespace trajkern::cpu::test
