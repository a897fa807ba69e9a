// The rows that may be among a query's k nearest, and how they are narrowed to the answer.
#pragma once

#include "cpu/knn.h"

namespace trajkern::cpu {

// The bounds are never negative. They are equal once the distance has been measured.
struct Candidate {
  float lower, upper;
  uint32_t row;
};
using Candidates = std::vector<Candidate>;

// For a search that is left with too few candidates, which sound codes rule out.
[[noreturn]] void throw_mismatch();

void measure(const Target& target, const KnnBank& bank, Values query, Candidate& candidate);

// Drops what the k-th upper bound rules out, and returns that bound. It is infinite for fewer than k candidates.
float tighten(const Target& target, Candidates& list, int64_t k);

// The same, but betting that each distance is in the lowest `share` of its interval. The caller must check the bet.
float tighten_boldly(const Target& target, Candidates& list, int64_t k, float share);

// Measures every candidate and keeps the k nearest. This bounds the memory where the filter does not bite.
float keep_nearest(const Target& target, const KnnBank& bank, Values query, Candidates& list, int64_t k);

// Writes the answers, given a list for each query. An empty list stands for a query that is not finite.
void rerank(const Target& target, const KnnBank& bank, const KnnSearch& search, Candidates* lists, int threads);

}  // namespace trajkern::cpu
