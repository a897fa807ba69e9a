// Stands in for trajkern.ops.knn_index. Its choices may change the speed of a search, but never the answer.
#pragma once

#include "cpu/knn.h"
#include "data.h"

namespace trajkern::cpu::test {

struct Layout {
  // A random mirror and order; or, if `fitted`, ones that suit kClustered, so that the head dismisses whole panels.
  Layout(const Matrix& rows, int head, bool fitted);

  Matrix centre, mirror;
  std::vector<int64_t> order;
};

// Keeps references to `rows` and `layout`.
class EncodedBank {
 public:
  EncodedBank(const Target& target, const Matrix& rows, const Layout& layout, int threads);
  EncodedBank(const EncodedBank&) = delete;
  const Knn& knn() const { return *knn_; }

 private:
  std::vector<Word> heads_, tails_;
  std::vector<PanelStats> stats_;
  std::vector<float> centroids_;
  std::unique_ptr<Knn> knn_;
};

}  // namespace trajkern::cpu::test
