// Mahalanobis: one triangular product whitens a sample, and the kNN filter finds the nearest whitened mean.
// Where float32 cancels, float64 linear scores find the class, and x - mean is whitened.
#pragma once

#include <optional>

#include "cpu/knn.h"

namespace trajkern::cpu {

struct Factor {
  int rank;
  const float* rounded;  // (rank, width), upper triangular
  const double* exact;   // the same before rounding; null unless rounding leaks the directions that it ignores
};

// The caller keeps all of it alive but the rounded factors.
struct MahalanobisModel {
  int width;
  Values means, centre;       // (classes, width) and (width)
  const Knn* whitened_means;  // of factor * (means - centre)
  // The nearest class minimises offsets[c] + weights[c] . (x - centre).
  const double* weights;      // (classes, width)
  const double* offsets;      // (classes)
  Factor factor, background;  // the background's mean is the centre
};

// The squared length of a factor times a difference.
class Whitening {
 public:
  Whitening(const Target& target, const Factor& factor, int width);
  const PackedMatrix& matrix() const { return matrix_; }
  // The root of the sum of the squares of all the terms in the product, which its rounding error follows.
  float term_size(const float* difference) const;
  // Writes the result for each `from[i] - minus[i]`, which `differences` holds in float32.
  void measure(const Values* from, const Values* minus, const Rows<float>& differences, int count, float* results,
               int threads) const;

 private:
  const Target& target_;
  int width_, rank_;
  const double* exact_;
  PackedMatrix matrix_;
  std::vector<float> column_norms_;
};

class Mahalanobis {
 public:
  Mahalanobis(const Target& target, const MahalanobisModel& model);
  const MahalanobisModel& model() const { return model_; }
  // `background` may be null.
  void run(Values x, int64_t batch, float* distances, int64_t* classes, float* background, int threads) const;

 private:
  int64_t class_count() const { return model_.whitened_means->bank().count; }
  bool mostly_cancels() const;
  bool is_crowded() const;
  void run_block(Values x, int count, float* distances, int64_t* classes, float* background, int threads) const;
  void search_whitened(const Rows<float>& centred, int count, float* distances, int64_t* classes, int threads) const;
  void search_crowded(const float* whitened, int count, float* distances, int64_t* classes, int threads) const;
  void measure_from_means(const Values* samples, const float* term_sizes, int count, float* distances, int64_t* classes,
                          int threads) const;
  int64_t best_class(Values x, const double* scores, float term_size) const;

  const Target& target_;
  MahalanobisModel model_;
  Whitening whitening_, background_;
  bool skips_search_;
  std::optional<PackedMatrix> crowded_means_;  // the whitened means, if the filter could not tell them apart
};

}  // namespace trajkern::cpu
