// Linear surprise, one transition of a block of samples at a time, so that the residuals never leave the cache.
#pragma once

#include "cpu/matrix.h"

namespace trajkern::cpu {

struct LinearSurpriseModel {
  int classes;
  std::vector<int> widths;  // of the blocks, whose states lie side by side in a path
  Values routes;            // (classes, path width); the only part that the caller must keep alive
  const float* weights;     // each transition's (next width, width) matrix in turn
  const float* scale;       // 1 / sqrt(variance), for each column after the first block's
};

class LinearSurprise {
 public:
  LinearSurprise(const Target& target, const LinearSurpriseModel& model);
  int64_t path_width() const { return path_width_; }
  int64_t transitions() const { return transitions_.size(); }
  void run(Values paths, const int64_t* classes, int64_t batch, float* terms, int threads) const;

 private:
  struct Transition {
    int64_t first_column;
    int inputs, outputs;
    PackedMatrix weights;
    std::vector<float> scale;  // padded to whole panels
  };

  void run_block(const Transition& step, Values paths, const int64_t* classes, int count, float* terms,
                 int threads) const;

  const Target& target_;
  int classes_;
  Values routes_;
  int64_t path_width_ = 0, weight_count_ = 0;
  std::vector<Transition> transitions_;
};

}  // namespace trajkern::cpu
