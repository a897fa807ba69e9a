// Exact kNN: an int8 filter with proven bounds, then direct differences for the rows that it cannot decide.
#pragma once

#include "cpu/knn_coder.h"

namespace trajkern::cpu {

// The caller owns all of it, so that it can lie in a mapped file. P is the number of panels.
struct KnnBank {
  int64_t count;
  int width, head;
  Values rows;           // (count, width)
  Values centre;         // (width)
  const float* mirror;   // (width, head): see Coder
  const int64_t* order;  // (count): the rows in the order of their codes, in which neighbours are alike
  // `encode_bank` fills these.
  Word* heads;        // (P, head / 4, kPanel)
  Word* tails;        // (P, tail / 4, kPanel)
  PanelStats* stats;  // (P)
  float* centroids;   // (P, head + 1): each panel's mean head, then its mean squared norm

  int64_t panels() const { return ceil_div(count, kPanel); }
};

void encode_bank(const Target& target, const KnnBank& bank, int threads);

struct KnnSearch {
  Values queries;  // (count, width)
  int64_t count, k;
  float* distances;  // (count, k), ascending; or (count), the k-th alone, if `indices` is null
  int64_t* indices;
  // Rows that are farther count as absent: a neighbour that is then missing gets this distance, and the index -1.
  float at_most = kInfinity;

  int64_t columns() const { return indices ? k : 1; }
};

class Knn {
 public:
  Knn(const Target& target, const KnnBank& bank);
  const KnnBank& bank() const { return bank_; }
  void run(const KnnSearch& search, int threads) const;

 private:
  friend class Scan;

  const Target& target_;
  KnnBank bank_;
  std::vector<uint32_t> order_;
  Coder coder_;
  PackedMatrix centroids_;
  std::vector<float> mean_norms2_;
};

}  // namespace trajkern::cpu
