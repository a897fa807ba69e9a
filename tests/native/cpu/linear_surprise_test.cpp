#include <numeric>

#include "checks.h"
#include "cpu/linear_surprise.h"
#include "cpu/roots.h"
#include "data.h"

namespace trajkern::cpu::test {
namespace {

constexpr int kClasses = 3;

void run(Checkers& checkers, Kind kind, const std::vector<int>& widths, int batch) {
  const int width = std::accumulate(widths.begin(), widths.end(), 0), transitions = widths.size() - 1;
  const Matrix data = draw(kind, kClasses + batch, width);
  const Matrix routes = data.slice(0, kClasses), paths = data.slice(kClasses, batch), last = paths.slice(batch - 1, 1);
  Random random(1);
  const Matrix weights = random.normal(1, std::inner_product(widths.begin() + 1, widths.end(), widths.begin(), 0), 0.2);
  const Matrix scale = random.normal(1, width - widths[0], kind == kHuge ? 1e-3 : kind == kTiny ? 1e3 : 1);

  std::vector<int64_t> classes;
  std::vector<double> exact, allowed;  // each term's root, and the bound on its error
  for (int sample = 0; sample < batch; ++sample) {
    classes.push_back((sample + 2) % kClasses);
    const auto residual = [&](int i) { return paths(sample, i) - routes(classes.back(), i); };
    for (int layer = 0, first = 0, weight = 0; layer < transitions; first += widths[layer++]) {
      const int next = first + widths[layer];
      double term = 0, uncancelled = 0;
      for (int column = next; column < next + widths[layer + 1]; ++column) {
        double error = residual(column), size = std::abs(error);
        for (int i = first; i < next; ++i) {
          const double product = weights(0, weight++) * residual(i);
          error -= product, size += std::abs(product);
        }
        term += std::pow(error * scale(0, column - widths[0]), 2);
        uncancelled += std::pow(size * scale(0, column - widths[0]), 2);
      }
      exact.push_back(std::sqrt(term));
      allowed.push_back((widths[layer] + widths[layer + 1] + 256) * 0x1p-24 * std::sqrt(uncancelled));
    }
  }

  for (Checker& check : checkers) {
    check.context = describe(kind, {transitions, width, batch});
    const LinearSurprise op(check.target, {kClasses, widths, routes.values(), weights.floats(), scale.floats()});
    const auto terms = [&](const Matrix& rows, int threads) {
      std::vector<float> found(rows.rows * transitions, -1);
      op.run(rows.values(), &classes[batch - rows.rows], rows.rows, found.data(), threads);
      return found;
    };
    const std::vector<float> found = terms(paths, 1);
    for (size_t i = 0; i < exact.size(); ++i) {
      check.that(std::abs(std::sqrt(double{found[i]}) - exact[i]) <= allowed[i], "a term is within its bound");
    }
    check.same(terms(paths, 3), found, 0, "threads change nothing");
    check.same(terms(last, 3), found, (batch - 1) * transitions, "the batch changes nothing");
  }
}

void fold(Checkers& checkers, Kind kind, int columns, int width, int batch) {
  const Matrix x = draw(kind, batch, columns);
  const int kept = lesser(columns, width);
  std::vector<double> exact(batch * kept);
  for (int row = 0; row < batch; ++row) {
    double total = 0;
    for (int i = 0; i < columns; ++i) total += std::abs(x(row, i));
    for (int i = 0; total > 0 && i < columns; ++i) {
      exact[row * kept + i % width] += std::copysign(std::sqrt(std::abs(x(row, i)) / total), x(row, i));
    }
  }
  for (Checker& check : checkers) {
    check.context = describe(kind, {columns, width, batch});
    std::vector<float> found(exact.size(), -1), threaded = found;
    fold_roots(check.target, {{x.floats(), columns, columns}}, batch, width, found.data(), 1);
    fold_roots(check.target, {{x.floats(), columns, columns}}, batch, width, threaded.data(), 3);
    for (size_t i = 0; i < exact.size(); ++i) check.that(std::abs(found[i] - exact[i]) <= 1e-5, "a folded root");
    check.same(threaded, found, 0, "threads change nothing");
  }
}

}  // namespace

void test_linear_surprise(Checkers& checkers) {
  for (int kind = 0; kind < kKinds; ++kind) run(checkers, Kind(kind), {45, 1, 37, 32}, 7);
  for (int size = 1; size <= 13; ++size) run(checkers, kNormal, {size, 5 * size - 4}, size);
  run(checkers, kNormal, {131, 200}, 13);     // threads share a matrix
  run(checkers, kNormal, {40, 50, 30}, 101);  // each has blocks of its own
}

void test_fold_roots(Checkers& checkers) {
  for (int kind = 0; kind < kFloat64; ++kind) fold(checkers, Kind(kind), 101, 37, 3);
  for (int size = 1; size <= 18; ++size) fold(checkers, kNormal, 2 * size - 1, size, 2);
  fold(checkers, kNormal, 1100, 2000, 70);
}

}  // namespace trajkern::cpu::test
