// Surprise, a block of transitions at a time, so that residuals and hidden units never leave the cache.
#pragma once

#include "cpu/matrix.h"

namespace trajkern::cpu {

// Throws if a class has no route. Returns a copy, which no other thread can change.
std::vector<int64_t> checked_classes(const int64_t* classes, int64_t batch, int routes);

struct SurpriseModel {
  int classes, layers, width, hidden;
  Values routes;       // (classes, layers, width); the only part that the caller must keep alive
  const float* w1;     // (hidden, width)
  const float* bias1;  // (layers - 1, hidden): w1 * depth + b1
  const float* w2;     // (width, hidden)
  const float* b2;     // (width)
  const float* scale;  // (layers - 1, width): 1 / sqrt(variance)
};

class Surprise {
 public:
  // `bfloat16` rounds the operands of both products, where the target has the instruction.
  Surprise(const Target& target, const SurpriseModel& model, bool bfloat16);
  const SurpriseModel& model() const { return model_; }
  void run(Values states, const int64_t* classes, int64_t batch, float* terms, int threads) const;

 private:
  void run_block(Values states, const int64_t* classes, int64_t first, int count, float* terms, int threads) const;

  const Target& target_;
  SurpriseModel model_;
  Form form_;
  PackedMatrix w1_, w2_;
  std::vector<float> bias1_, b2_, scale_;  // padded to whole panels
};

}  // namespace trajkern::cpu
