// Mahalanobis: one triangular product whitens a sample, and the kNN filter finds the nearest whitened mean.
#pragma once

#include "cpu/knn.h"

namespace trajkern::cpu {

struct MahalanobisModel {
  int width, background_rank;
  Values means, centre;            // (classes, width) and (width), which the caller keeps alive
  const Knn* whitened_means;       // of factor * (means - centre), likewise; its width is the rank
  const float* factor;             // (rank, width), upper triangular
  const float* background_factor;  // (background_rank, width), likewise; the background's mean is the centre
};

class Mahalanobis {
 public:
  Mahalanobis(const Target& target, const MahalanobisModel& model);
  const MahalanobisModel& model() const { return model_; }
  // `background` may be null.
  void run(Values x, int64_t batch, float* distances, int64_t* classes, float* background, int threads) const;

 private:
  void run_block(Values x, int count, float* distances, int64_t* classes, float* background, int threads) const;
  void measure_from_means(Values x, const float* whitened, float margin, float& distance, int64_t& label,
                          int threads) const;
  RowSums squared_norms(const PackedMatrix& factor, const Rows<float>& rows, int count, int threads) const;

  const Target& target_;
  MahalanobisModel model_;
  int rank_;
  PackedMatrix factor_, background_factor_;
  std::vector<float> column_norms_;
};

}  // namespace trajkern::cpu
