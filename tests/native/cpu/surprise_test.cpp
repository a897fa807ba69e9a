#include <stdexcept>

#include "checks.h"
#include "cpu/surprise.h"
#include "data.h"

namespace trajkern::cpu::test {
namespace {

constexpr int kClasses = 3;

struct Case {
  Kind kind;
  int layers, width, hidden, batch;
};

class Predictor {
 public:
  Predictor(const Case& c, const Matrix& routes, Random random = Random(1))
      : c_(c),
        routes_(routes),
        w1_(random.normal(c.hidden, c.width, 1 / std::sqrt(c.width))),
        bias1_(random.normal(c.layers - 1, c.hidden, 0.3)),
        w2_(random.normal(c.width, c.hidden, 1 / std::sqrt(c.hidden))),
        b2_(random.normal(1, c.width, 0.3)),
        scale_(random.normal(c.layers - 1, c.width, 1)) {}

  SurpriseModel model() const {
    return {kClasses,     c_.layers,       c_.width,     c_.hidden,    routes_.values(),
            w1_.floats(), bias1_.floats(), w2_.floats(), b2_.floats(), scale_.floats()};
  }

  // In float64.
  double term(const Matrix& states, int sample, int label, int layer) const {
    const auto residual = [&](int at, int i) {
      return states(sample * c_.layers + at, i) - routes_(label * c_.layers + at, i);
    };
    std::vector<double> hidden(c_.hidden);
    for (int unit = 0; unit < c_.hidden; ++unit) {
      double x = bias1_(layer, unit);
      for (int i = 0; i < c_.width; ++i) x += w1_(unit, i) * residual(layer, i);
      hidden[unit] = 0.5 * x * std::erfc(-x / std::sqrt(2));
    }
    double total = 0;
    for (int i = 0; i < c_.width; ++i) {
      double error = residual(layer + 1, i) - b2_(0, i);
      for (int unit = 0; unit < c_.hidden; ++unit) error -= w2_(i, unit) * hidden[unit];
      total += std::pow(error * scale_(layer, i), 2);
    }
    return total;
  }

 private:
  const Case c_;
  const Matrix routes_, w1_, bias1_, w2_, b2_, scale_;
};

std::vector<float> terms(const Surprise& op, const Matrix& states, const std::vector<int64_t>& classes, int threads) {
  std::vector<float> found(classes.size() * (op.model().layers - 1), -1);
  op.run(states.values(), classes.data(), classes.size(), found.data(), threads);
  return found;
}

bool refuses(const Surprise& op, const Matrix& states, int64_t label) {
  try {
    terms(op, states, {label}, 1);
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

void run(Checkers& checkers, const Case& c, bool bfloat16, double tolerance) {
  const Matrix data = draw(c.kind, (kClasses + c.batch) * c.layers, c.width);
  const Predictor predictor(c, data.slice(0, kClasses * c.layers));
  Matrix states = data.slice(kClasses * c.layers, c.batch * c.layers);
  if (c.batch > 4) states.set(c.layers + 1, c.width - 1, kNan);
  std::vector<int64_t> classes;
  std::vector<double> exact;
  for (int sample = 0; sample < c.batch; ++sample) {
    classes.push_back((sample + 2) % kClasses);
    for (int layer = 0; layer < c.layers - 1; ++layer) {
      exact.push_back(predictor.term(states, sample, classes.back(), layer));
    }
  }
  const Matrix last = states.slice((c.batch - 1) * c.layers, c.layers);

  for (Checker& check : checkers) {
    if (bfloat16 && !check.target.multiply_bfloat16) continue;
    check.context = describe(c.kind, {c.layers, c.width, c.hidden, c.batch});
    const Surprise op(check.target, predictor.model(), bfloat16);
    const std::vector<float> found = terms(op, states, classes, 1);
    for (size_t i = 0; i < exact.size(); ++i) {
      if (std::isnan(exact[i])) check.that(std::isnan(found[i]), "a NaN state gives a NaN term");
      if (!std::isnan(exact[i])) check.near(found[i], exact[i], tolerance, "a term");
    }
    check.same(terms(op, states, classes, 3), found, 0, "threads change nothing");
    check.same(terms(op, last, {classes.back()}, 3), found, (c.batch - 1) * (c.layers - 1),
               "the batch changes nothing");
    check.that(refuses(op, last, -1) && refuses(op, last, kClasses), "a class out of range is refused");
  }
}

void run_all(Checkers& checkers, bool bfloat16, double tolerance) {
  for (int kind = 0; kind < kKinds; ++kind) {
    if (kind != kHuge) run(checkers, {Kind(kind), 4, 45, 37, 7}, bfloat16, tolerance);  // kHuge overflows float32
  }
  for (int size = 1; size <= 13; ++size) run(checkers, {kNormal, 2, size + 7, 5 * size - 4, size}, bfloat16, tolerance);
  run(checkers, {kNormal, 14, 131, 70, 2}, bfloat16, tolerance);  // threads share a block
  run(checkers, {kNormal, 6, 19, 17, 121}, bfloat16, tolerance);  // each has blocks of its own, which split samples
}

}  // namespace

void test_surprise(Checkers& checkers) { run_all(checkers, false, 1e-4); }

// Operands have 8 bits.
void test_surprise_in_bfloat16(Checkers& checkers) {
  const auto rounds = [](const Checker& check) { return check.target.multiply_bfloat16 != nullptr; };
  if (std::any_of(checkers.begin(), checkers.end(), rounds)) run_all(checkers, true, 2e-2);
}

}  // namespace trajkern::cpu::test
