#include "cpu/linear_surprise.h"

#include "cpu/surprise.h"

namespace trajkern::cpu {
namespace {

// At a width of 256, two states of each row and the matrix between them fit a 512 KB cache.
constexpr int kBlockRows = 48;
constexpr float kNoBias[kPanel] = {};

}  // namespace

LinearSurprise::LinearSurprise(const Target& target, const LinearSurpriseModel& model)
    : target_(target), classes_(model.classes), routes_(model.routes) {
  const float* scale = model.scale;
  for (size_t block = 1; block < model.widths.size(); ++block) {
    const int inputs = model.widths[block - 1], outputs = model.widths[block];
    transitions_.push_back({path_width_, inputs, outputs,
                            PackedMatrix(target, model.weights + weight_count_, outputs, inputs, Form::kDense),
                            padded_to_panels(scale, 1, outputs)});
    path_width_ += inputs;
    weight_count_ += int64_t{inputs} * outputs;
    scale += outputs;
  }
  path_width_ += model.widths.back();
}

void LinearSurprise::run(Values paths, const int64_t* classes, int64_t batch, float* terms, int threads) const {
  const std::vector<int64_t> checked = checked_classes(classes, batch, classes_);
  const int64_t tasks = transitions() * ceil_div(batch, kBlockRows);
  threads = threads_for(threads, 1.0 * batch * weight_count_);
  const bool many = 2 * tasks > threads;  // a few tasks get all the threads in turn
  // In a small batch, a thread starts on the same transitions in every call, so their weights stay in its cache.
  parallel_for_cached(many ? threads : 1, tasks, [&](int64_t task, int) {
    const int64_t layer = task % transitions(), first = task / transitions() * kBlockRows;
    const Transition& step = transitions_[layer];
    const int count = lesser<int64_t>(kBlockRows, batch - first);
    run_block(step, paths + first * path_width_, &checked[first], count, terms + first * transitions() + layer,
              many ? 1 : threads_for(threads, 1.0 * count * step.inputs * step.outputs));
  });
}

void LinearSurprise::run_block(const Transition& step, Values paths, const int64_t* classes, int count, float* terms,
                               int threads) const {
  // The two states are neighbours in a path, so they are subtracted as one.
  const int width = step.inputs + step.outputs, padded_width = step.inputs + step.scale.size();
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> residuals(buffer, count, padded_width);
  for (int row = 0; row < count; ++row) {
    target_.subtract(paths + (row * path_width_ + step.first_column),
                     routes_ + (classes[row] * path_width_ + step.first_column), width, residuals[row]);
    std::fill(residuals[row] + width, residuals[row] + padded_width, 0.f);
  }

  RowSums errors(count, step.weights.panels());
  step.weights.multiply(
      threads, count, [&](int row) { return residuals[row]; },
      [&](int row, int64_t panel, const float* values) {
        const int64_t column = panel * kPanel;
        errors.at(row, panel) =
            target_.squared_error(values, kNoBias, residuals[row] + step.inputs + column, &step.scale[column]);
      });
  for (int row = 0; row < count; ++row) terms[row * transitions()] = errors.total(row);
}

}  // namespace trajkern::cpu
