#include "cpu/mahalanobis.h"

#include <cmath>
#include <numeric>

#include "cpu/wide_samples.h"

namespace trajkern::cpu {
namespace {

// Enough rows to share the reading of the factor and of the means' codes.
constexpr int kBlockRows = 96;

// Whitening errs by about 2^-24 of the size of its terms. Past this ratio of that size to the root of the distance,
// the error could pass 3e-4.
constexpr float kMaxCancellation = 3e3f;

// Summed in chains of this length, a score errs by about 2^-22 of its terms' size. Eight times that is allowed for.
constexpr int kChain = 256;
constexpr double kScoreRounding = 0x1p-19;
// Classes whose distances differ by less than this share are as good as tied.
constexpr double kNegligibleShare = 5e-5;

bool cancels(float term_size, float distance) { return term_size > kMaxCancellation * std::sqrt(distance); }

bool is_finite(Values values, int count) {
  for (int i = 0; i < count; ++i) {
    if (!std::isfinite(values[i])) return false;
  }
  return true;
}

}  // namespace

Whitening::Whitening(const Target& target, const Factor& factor, int width)
    : target_(target),
      width_(width),
      rank_(factor.rank),
      exact_(factor.exact),
      matrix_(target, factor.rounded, rank_, width, Form::kUpperTriangular),
      column_norms_(width) {
  std::vector<double> sums(width);
  for (int64_t row = 0; row < rank_; ++row) {
    for (int i = 0; i < width; ++i) sums[i] += std::pow(double{factor.rounded[row * width + i]}, 2);
  }
  std::transform(sums.begin(), sums.end(), column_norms_.begin(), [](double sum) { return std::sqrt(sum); });
}

float Whitening::term_size(const float* difference) const {
  return std::sqrt(target_.sum_squares(difference, column_norms_.data(), width_));
}

void Whitening::measure(const Values* from, const Values* minus, const Rows<float>& differences, int count,
                        float* results, int threads) const {
  RowSums sums(count, matrix_.panels());
  matrix_.multiply(
      threads, count, [&](int row) { return differences[row]; },
      [&](int row, int64_t panel, const float* values) {
        sums.at(row, panel) = target_.sum_squares(values, nullptr, kPanel);
      });
  std::vector<int> leaking;
  for (int row = 0; row < count; ++row) {
    results[row] = sums.total(row);
    if (exact_ && cancels(term_size(differences[row]), results[row])) leaking.push_back(row);
  }
  if (leaking.empty()) return;

  TRAJKERN_THREAD_LOCAL(Buffer<double>[2], buffers);
  const WideSamples samples(
      target_, buffers[0], leaking.size(), width_, [&](int i) { return from[leaking[i]]; },
      [&](int i) { return minus[leaking[i]]; });
  double* squares = buffers[1].reserve(leaking.size() * rank_);
  samples.multiply(threads, exact_, rank_, true,
                   [&](int64_t i, int64_t row, double value) { squares[i * rank_ + row] = value * value; });
  for (size_t i = 0; i < leaking.size(); ++i) {
    results[leaking[i]] = static_cast<float>(std::accumulate(squares + i * rank_, squares + (i + 1) * rank_, 0.0));
  }
}

Mahalanobis::Mahalanobis(const Target& target, const MahalanobisModel& model)
    : target_(target),
      model_(model),
      whitening_(target, model.factor, model.width),
      background_(target, model.background, model.width),
      skips_search_(mostly_cancels()) {
  if (skips_search_ || !is_crowded()) return;
  const Values means = model.whitened_means->bank().rows;
  const int rank = model.factor.rank;
  crowded_means_.emplace(target, class_count(), rank, Form::kDense,
                         [=](int64_t c, int i) { return static_cast<float>(means[c * rank + i]); });
}

// Whether most classes are so far from the centre that float32 would fail on their typical samples.
bool Mahalanobis::mostly_cancels() const {
  std::vector<float> centred(model_.width);
  int64_t far = 0;
  for (int64_t c = 0; c < class_count(); ++c) {
    target_.subtract(model_.means + c * model_.width, model_.centre, model_.width, centred.data());
    far += cancels(whitening_.term_size(centred.data()), model_.factor.rank);
  }
  return 2 * far > class_count();
}

// Whether a typical sample has many classes within the int8 bound of its own, which is about a tenth of |x||mean|.
bool Mahalanobis::is_crowded() const {
  constexpr int kProbes = 8, kFewRivals = 32;
  const Values means = model_.whitened_means->bank().rows;
  const int64_t rank = model_.factor.rank;
  int64_t rivals = 0;
  for (int probe = 0; probe < kProbes; ++probe) {
    const int64_t own = class_count() * probe / kProbes;
    const double bound = 0.1 * std::sqrt((model_.offsets[own] + rank) * model_.offsets[own]);
    for (int64_t c = 0; c < class_count(); ++c) {
      rivals += target_.distance(means + own * rank, means + c * rank, rank) < bound;
    }
  }
  return rivals / kProbes > greater<int64_t>(kFewRivals, class_count() / 10);
}

void Mahalanobis::run(Values x, int64_t batch, float* distances, int64_t* classes, float* background,
                      int threads) const {
  const double work = 1.0 * batch * model_.factor.rank * (model_.width + class_count());
  for_each_block(threads_for(threads, work), batch, kBlockRows, [&](int64_t first, int count, int team) {
    run_block(x + first * model_.width, count, distances + first, classes + first,
              background ? background + first : nullptr, team);
  });
}

void Mahalanobis::run_block(Values x, int count, float* distances, int64_t* classes, float* background,
                            int threads) const {
  const int64_t width = model_.width;
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> centred(buffer, count, width);
  Values samples[kBlockRows], centres[kBlockRows];
  float term_sizes[kBlockRows];
  parallel_for(threads, count, [&](int64_t row, int) {
    samples[row] = x + row * width, centres[row] = model_.centre;
    target_.subtract(samples[row], model_.centre, width, centred[row]);
    term_sizes[row] = whitening_.term_size(centred[row]);
  });
  if (background) background_.measure(samples, centres, centred, count, background, threads);
  if (!skips_search_) search_whitened(centred, count, distances, classes, threads);

  int rows[kBlockRows], left = 0;
  for (int row = 0; row < count; ++row) {
    if (!std::isfinite(term_sizes[row]) && !is_finite(samples[row], width)) {
      distances[row] = kNan, classes[row] = 0;
      if (background) background[row] = kNan;
    } else if (skips_search_ || classes[row] < 0 || cancels(term_sizes[row], distances[row])) {
      samples[left] = samples[row], term_sizes[left] = term_sizes[row], rows[left++] = row;
    }
  }
  if (!left) return;
  float again[kBlockRows];
  int64_t winners[kBlockRows];
  measure_from_means(samples, term_sizes, left, again, winners, threads);
  for (int i = 0; i < left; ++i) distances[rows[i]] = again[i], classes[rows[i]] = winners[i];
}

void Mahalanobis::search_whitened(const Rows<float>& centred, int count, float* distances, int64_t* classes,
                                  int threads) const {
  const int64_t rank = model_.factor.rank;
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  float* whitened = buffer.reserve(count * rank);
  whitening_.matrix().multiply(
      threads, count, [&](int row) { return centred[row]; },
      [&](int row, int64_t panel, const float* values) {
        std::copy_n(values, lesser<int64_t>(kPanel, rank - panel * kPanel), whitened + row * rank + panel * kPanel);
      });
  if (crowded_means_) return search_crowded(whitened, count, distances, classes, threads);
  model_.whitened_means->run({{whitened, false}, count, 1, distances, classes}, threads);
}

// A float32 product scores every class. Those within its rounding of the best are measured, if that could matter.
void Mahalanobis::search_crowded(const float* whitened, int count, float* distances, int64_t* classes,
                                 int threads) const {
  const int64_t rank = model_.factor.rank;
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> scores(buffer, count, class_count());
  crowded_means_->multiply(
      threads, count, [&](int row) { return whitened + row * rank; },
      [&](int row, int64_t panel, const float* dots) {
        const int64_t first = panel * kPanel, end = lesser(first + kPanel, class_count());
        for (int64_t c = first; c < end; ++c) scores[row][c] = model_.offsets[c] - 2.0 * dots[c - first];
      },
      kChain);
  parallel_for(threads, count, [&](int64_t row, int) {
    const float *sample = whitened + row * rank, *score = scores[row];
    const auto measure = [&](int64_t c) {
      return target_.distance({sample, false}, model_.whitened_means->bank().rows + c * rank, rank);
    };
    int64_t best = std::min_element(score, score + class_count()) - score;
    float least = measure(best);
    // A class that is nearer has a mean no longer than this.
    const double length = std::sqrt(target_.sum_squares(sample, nullptr, rank)), reach = length + std::sqrt(least);
    const double slack = kScoreRounding * reach * (reach + length), limit = score[best] + slack;
    const bool matters = slack > kNegligibleShare * least;
    for (int64_t c = 0; matters && c < class_count(); ++c) {
      if (score[c] > limit) continue;
      const float distance = measure(c);
      if (distance < least || (distance == least && c < best)) least = distance, best = c;
    }
    distances[row] = least, classes[row] = least < kInfinity ? best : -1;
  });
}

void Mahalanobis::measure_from_means(const Values* samples, const float* term_sizes, int count, float* distances,
                                     int64_t* classes, int threads) const {
  const int64_t width = model_.width, means = class_count();
  TRAJKERN_THREAD_LOCAL(Buffer<double>[2], buffers);
  const WideSamples centred(
      target_, buffers[0], count, width, [&](int i) { return samples[i]; }, [&](int) { return model_.centre; });
  double* scores = buffers[1].reserve(count * means);
  centred.multiply(threads, model_.weights, means, false,
                   [&](int i, int64_t c, double dot) { scores[i * means + c] = dot + model_.offsets[c]; });

  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> differences(buffer, count, width);
  Values winners[kBlockRows];
  parallel_for(threads, count, [&](int64_t i, int) {
    classes[i] = best_class(samples[i], scores + i * means, term_sizes[i]);
    winners[i] = model_.means + classes[i] * width;
    target_.subtract(samples[i], winners[i], width, differences[i]);
  });
  whitening_.measure(samples, winners, differences, count, distances, threads);
}

// Scores are as large as the squared distance from the centre, so even float64 may not tell two classes apart. The gap
// between such a pair is taken about their midpoint, where nothing large is squared.
int64_t Mahalanobis::best_class(Values x, const double* scores, float term_size) const {
  const int64_t width = model_.width, least = std::min_element(scores, scores + class_count()) - scores;
  const double offset = model_.offsets[least];
  const double limit = scores[least] + 0x1p-50 * std::sqrt(width) * (offset + std::sqrt(offset) * term_size);
  int64_t best = -1;
  for (int64_t c = 0; c < class_count(); ++c) {
    if (c != least && !(scores[c] <= limit)) continue;
    double gap = 0;
    if (best >= 0) {
      const Values a = model_.means + c * width, b = model_.means + best * width;
      const double *of_a = model_.weights + c * width, *of_b = model_.weights + best * width;
      for (int i = 0; i < width; ++i) gap += (of_a[i] - of_b[i]) * ((x[i] - a[i]) + (x[i] - b[i]));
    }
    if (best < 0 || gap < 0) best = c;
  }
  return best;
}

}  // namespace trajkern::cpu
