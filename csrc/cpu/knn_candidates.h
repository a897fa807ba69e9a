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

inline Candidate measured(uint32_t row, float distance) {
  if (distance != distance) distance = kInfinity;  // NaN would break the sorting
  return {distance, distance, row};
}

// Orders measured candidates as the answers are ordered.
inline constexpr auto kNearer = [](const Candidate& a, const Candidate& b) {
  return a.upper != b.upper ? a.upper < b.upper : a.row < b.row;
};

// The k least of the values that it is shown, in order. For a small k, that is quicker than any selection.
class FewLeast {
 public:
  static constexpr int kMost = 8;

  FewLeast() { std::fill_n(values_, kMost, kInfinity); }
  float kth(int k) const { return values_[k - 1]; }
  void add(float value, int k) {
    if (!(value < kth(k))) return;
    int i = k - 1;
    for (; i > 0 && value < values_[i - 1]; --i) values_[i] = values_[i - 1];
    values_[i] = value;
  }

 private:
  float values_[kMost];
};

// A list for each query and worker. The first worker's lists are consecutive.
class WorkerLists {
 public:
  WorkerLists(int64_t queries, int threads) : queries_(queries), lists_(queries * threads) {}
  Candidates& of(int query, int worker = 0) { return lists_[worker * queries_ + query]; }

  // Moves a query's candidates to the first worker's list.
  Candidates& gather(int query) {
    for (size_t other = queries_ + query; other < lists_.size(); other += queries_) {
      lists_[query].insert(lists_[query].end(), lists_[other].begin(), lists_[other].end());
      lists_[other].clear();
    }
    return lists_[query];
  }

 private:
  int64_t queries_;
  std::vector<Candidates> lists_;
};

// The most candidates that one worker holds for one query.
inline int64_t list_limit(const KnnBank& bank, int64_t k) { return lesser(bank.count, 16 * k + 8192); }

inline bool lacks_rows(const KnnSearch& search, const Candidates& list) {
  return search.at_most == kInfinity && static_cast<int64_t>(list.size()) < search.k;
}

// What it costs to measure some of a panel's rows, given a bit each. A row alone costs four times its share of a tile.
inline int measuring_cost(uint32_t rows) { return lesser(kPanel, 4 * __builtin_popcount(rows)); }

template <class Visit>
void for_each_query(int threads, const std::vector<int>& ids, Visit visit) {
  const int64_t count = ids.size(), run = std::clamp<int64_t>(count / (8 * threads), 1, 16);
  parallel_for(threads, ceil_div(count, run), [&](int64_t task, int) {
    for (int64_t i = run * task; i < lesser(run * (task + 1), count); ++i) visit(ids[i]);
  });
}

// For a search that is left with too few candidates, which sound codes rule out.
[[noreturn]] void throw_mismatch();

void measure(const Target& target, const KnnBank& bank, Values query, Candidate& candidate);

// Drops what the k-th upper bound rules out, and returns that bound. It is infinite for fewer than k candidates.
float tighten(const Target& target, Candidates& list, int64_t k);

// The same, but betting that each distance is in the lowest `share` of its interval. The caller must check the bet.
float tighten_boldly(const Target& target, Candidates& list, int64_t k, float share);

// Keeps the k nearest of at least k measured candidates, and returns the k-th.
Candidate keep_nearest(Candidates& list, int64_t k);

// Writes the answers of the queries `ids`, given a list for each query. A neighbour that a list lacks is at `at_most`.
void rerank(const Target& target, const KnnBank& bank, const KnnSearch& search, const std::vector<int>& ids,
            Candidates* lists, int threads);

}  // namespace trajkern::cpu
