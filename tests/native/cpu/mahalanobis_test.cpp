#include <algorithm>

#include "bank.h"
#include "checks.h"
#include "cpu/mahalanobis.h"

namespace trajkern::cpu::test {
namespace {

constexpr double kTolerance = 1e-3;

struct Case {
  Kind kind;
  int classes, width, rank, background_rank, batch;  // a rank short of the width is a singular covariance
};

struct Found {
  std::vector<float> distances, background;
  std::vector<int64_t> classes;
};

Found nearest(const Mahalanobis& op, const Matrix& x, bool with_background, int threads) {
  Found found{std::vector<float>(x.rows, -1), std::vector<float>(x.rows, -1), std::vector<int64_t>(x.rows, -1)};
  op.run(x.values(), x.rows, found.distances.data(), found.classes.data(),
         with_background ? found.background.data() : nullptr, threads);
  return found;
}

Matrix upper_triangular(Random& random, int rank, int width, double scale) {
  Matrix factor(rank, width);
  for (int row = 0; row < rank; ++row) {
    for (int i = row; i < width; ++i) factor.set(row, i, scale * ((i == row) + random.normal() / std::sqrt(width)));
  }
  return factor;
}

// factor * (rows - centre), summed in float64.
Matrix whiten(const Matrix& factor, const Matrix& rows, const Matrix& centre, bool wide) {
  Matrix whitened(rows.rows, factor.rows, wide);
  for (int row = 0; row < rows.rows; ++row) {
    for (int j = 0; j < factor.rows; ++j) {
      double sum = 0;
      for (int i = j; i < factor.width; ++i) sum += factor(j, i) * (rows(row, i) - centre(0, i));
      whitened.set(row, j, sum);
    }
  }
  return whitened;
}

// Between each row of `a` and each row of `b`.
std::vector<std::vector<double>> squared_distances(const Matrix& a, const Matrix& b) {
  std::vector<std::vector<double>> distances(a.rows, std::vector<double>(b.rows));
  for (int row = 0; row < a.rows; ++row) {
    for (int other = 0; other < b.rows; ++other) {
      for (int i = 0; i < a.width; ++i) distances[row][other] += std::pow(a(row, i) - b(other, i), 2);
    }
  }
  return distances;
}

void run(Checkers& checkers, const Case& c) {
  // The last sample is also the first mean, so its distance must be exactly 0.
  const Matrix data = draw(c.kind, c.batch + c.classes - 1, c.width), means = data.slice(c.batch - 1, c.classes);
  Matrix x = data.slice(0, c.batch);
  if (c.batch > 4) x.set(1, c.width - 1, kNan), x.set(3, 0, kInfinity);
  Random random(1);
  const double scale = c.kind == kTiny ? 1e17 : c.kind == kHuge ? 1e-17 : 1;
  const Matrix factor = upper_triangular(random, c.rank, c.width, scale);
  const Matrix background_factor = upper_triangular(random, c.background_rank, c.width, scale);
  const Matrix centre = means.mean(), whitened_means = whiten(factor, means, centre, false);
  const Layout layout(whitened_means, 0, false);
  const auto exact = squared_distances(whiten(factor, x, centre, true), whiten(factor, means, centre, true));
  const auto background = squared_distances(whiten(background_factor, x, centre, true), Matrix(1, c.background_rank));
  const bool with_background = c.background_rank > 0;
  const Matrix exact_means = whiten(factor, means, centre, true);
  std::vector<double> weights(c.classes * c.width), offsets(c.classes);
  for (int label = 0; label < c.classes; ++label) {
    for (int j = 0; j < c.rank; ++j) {
      offsets[label] += std::pow(exact_means(label, j), 2);
      for (int i = j; i < c.width; ++i) weights[label * c.width + i] -= 2 * exact_means(label, j) * factor(j, i);
    }
  }
  const std::vector<double> wide_factor(factor.floats(), factor.floats() + c.rank * c.width);

  for (Checker& check : checkers) {
    check.context = describe(c.kind, {c.classes, c.width, c.rank, c.background_rank, c.batch});
    const EncodedBank bank(check.target, whitened_means, layout, 1);
    const Mahalanobis op(check.target, {c.width,
                                        means.values(),
                                        centre.values(),
                                        &bank.knn(),
                                        weights.data(),
                                        offsets.data(),
                                        {c.rank, factor.floats(), c.rank < c.width ? wide_factor.data() : nullptr},
                                        {c.background_rank, background_factor.floats(), nullptr}});
    const Found found = nearest(op, x, with_background, 1);
    for (int row = 0; row < c.batch; ++row) {
      const int64_t label = found.classes[row];
      if (!std::isfinite(exact[row][0])) {
        check.that(std::isnan(found.distances[row]) && label == 0, "a sample that is not finite gets NaN and class 0");
        check.that(!with_background || std::isnan(found.background[row]), "and a NaN background");
        continue;
      }
      const double least = *std::min_element(exact[row].begin(), exact[row].end());
      check.near(found.distances[row], least, kTolerance, "the least distance");
      check.near(label >= 0 && label < c.classes ? exact[row][label] : kNan, least, kTolerance, "its class's distance");
      if (with_background) check.near(found.background[row], background[row][0], kTolerance, "the background");
    }
    for (const int count : {c.batch, 1}) {
      const Found again = nearest(op, x.slice(0, count), with_background, 3);
      check.same(again.distances, found.distances, 0, "neither threads nor the batch change a distance");
      check.same(again.classes, found.classes, 0, "neither threads nor the batch change a class");
      check.same(again.background, found.background, 0, "neither threads nor the batch change the background");
    }
  }
}

}  // namespace

void test_mahalanobis(Checkers& checkers) {
  for (int kind = 0; kind < kKinds; ++kind) run(checkers, {Kind(kind), 37, 45, 45, 33, 14});
  for (int size = 1; size <= 13; ++size) run(checkers, {kNormal, 3 * size - 2, size, size, size - 1, size});
  const Case cases[] = {
      {kFarFromOrigin, 5, 64, 8, 0, 6},     // a singular covariance
      {kTwoTightGroups, 5, 70, 33, 70, 6},  // likewise, and each distance is taken again from x - mean
      {kClustered, 70, 131, 131, 97, 25},   // threads share a block
      {kClustered, 20, 21, 21, 21, 450},    // each has blocks of its own
  };
  for (const Case& c : cases) run(checkers, c);
}

}  // namespace trajkern::cpu::test
