#include "cpu/mahalanobis.h"

#include <cmath>

namespace trajkern::cpu {
namespace {

// A block's inputs and one panel of the factor fit a 1 MB cache at a width of 2,048.
constexpr int kBlockRows = 72;

// Whitening errs by about 2^-24 of the size of its terms. Past this ratio of that size to the root of the distance,
// the error could pass 3e-4, and the distance is taken from x - mean instead.
constexpr float kMaxCancellation = 3e3f;

}  // namespace

Mahalanobis::Mahalanobis(const Target& target, const MahalanobisModel& model)
    : target_(target),
      model_(model),
      rank_(model.whitened_means->bank().width),
      factor_(target, model.factor, rank_, model.width, Form::kUpperTriangular),
      background_factor_(target, model.background_factor, model.background_rank, model.width, Form::kUpperTriangular),
      column_norms_(model.width) {
  std::vector<double> sums(model.width);
  for (int64_t row = 0; row < rank_; ++row) {
    for (int i = 0; i < model.width; ++i) sums[i] += std::pow(double{model.factor[row * model.width + i]}, 2);
  }
  std::transform(sums.begin(), sums.end(), column_norms_.begin(), [](double sum) { return std::sqrt(sum); });
}

void Mahalanobis::run(Values x, int64_t batch, float* distances, int64_t* classes, float* background,
                      int threads) const {
  const double work = 1.0 * batch * rank_ * (model_.width + model_.whitened_means->bank().count);
  for_each_block(threads_for(threads, work), batch, kBlockRows, [&](int64_t first, int count, int team) {
    run_block(x + first * model_.width, count, distances + first, classes + first,
              background ? background + first : nullptr, team);
  });
}

RowSums Mahalanobis::squared_norms(const PackedMatrix& factor, const Rows<float>& rows, int count, int threads) const {
  RowSums sums(count, factor.panels());
  factor.multiply(
      threads, count, [&](int row) { return rows[row]; },
      [&](int row, int64_t panel, const float* values) {
        sums.at(row, panel) = target_.sum_squares(values, nullptr, kPanel);
      });
  return sums;
}

void Mahalanobis::run_block(Values x, int count, float* distances, int64_t* classes, float* background,
                            int threads) const {
  const int64_t width = model_.width, rank = rank_;
  thread_local Buffer<float> buffers[2];
  const Rows<float> centred(buffers[0], count, width);
  float* whitened = buffers[1].reserve(count * rank);
  float term_sizes[kBlockRows];
  parallel_for(threads, count, [&](int64_t row, int) {
    target_.subtract(x + row * width, model_.centre, width, centred[row]);
    term_sizes[row] = std::sqrt(target_.sum_squares(centred[row], column_norms_.data(), width));
  });
  factor_.multiply(
      threads, count, [&](int row) { return centred[row]; },
      [&](int row, int64_t panel, const float* values) {
        std::copy_n(values, lesser<int64_t>(kPanel, rank - panel * kPanel), whitened + row * rank + panel * kPanel);
      });
  if (background) {
    const RowSums sums = squared_norms(background_factor_, centred, count, threads);
    for (int row = 0; row < count; ++row) background[row] = sums.total(row);
  }

  model_.whitened_means->run({{whitened, false}, count, 1, distances, classes}, threads);
  for (int row = 0; row < count; ++row) {
    if (classes[row] < 0) {
      classes[row] = 0;
      if (background) background[row] = kNan;
    } else if (term_sizes[row] > kMaxCancellation * std::sqrt(distances[row])) {
      const float margin = 0x1p-20f * term_sizes[row];
      measure_from_means(x + row * width, whitened + row * rank, margin, distances[row], classes[row], threads);
    }
  }
}

// Whitens x - mean for every class whose root distance is within `margin` of the least, and takes the nearest.
void Mahalanobis::measure_from_means(Values x, const float* whitened, float margin, float& distance, int64_t& label,
                                     int threads) const {
  const Knn& means = *model_.whitened_means;
  const float limit = std::sqrt(distance) + margin;
  std::vector<float> near;
  std::vector<int64_t> contenders;
  for (int64_t k = 2;; k *= 8) {
    k = lesser(k, means.bank().count);
    near.resize(k), contenders.resize(k);
    means.run({{whitened, false}, 1, k, near.data(), contenders.data()}, threads);
    if (k == means.bank().count || std::sqrt(near.back()) > limit) break;
  }
  contenders.resize(std::count_if(near.begin(), near.end(), [=](float d) { return std::sqrt(d) <= limit; }));
  std::sort(contenders.begin(), contenders.end());

  Buffer<float> buffer;
  const Rows<float> differences(buffer, kTileRows, model_.width);
  distance = kInfinity;
  for (size_t first = 0; first < contenders.size(); first += kTileRows) {
    const int count = lesser<size_t>(kTileRows, contenders.size() - first);
    for (int row = 0; row < count; ++row) {
      target_.subtract(x, model_.means + contenders[first + row] * model_.width, model_.width, differences[row]);
    }
    const RowSums sums = squared_norms(factor_, differences, count, threads);
    for (int row = 0; row < count; ++row) {
      if (sums.total(row) < distance) distance = sums.total(row), label = contenders[first + row];
    }
  }
}

}  // namespace trajkern::cpu
