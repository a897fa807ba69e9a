#include "cpu/surprise.h"

#include <stdexcept>
#include <string>

namespace trajkern::cpu {
namespace {

// A block's residuals and hidden units, with one panel of weights, fill most of a 1 MB cache at the usual sizes.
constexpr int kBlockRows = 96;

}  // namespace

std::vector<int64_t> checked_classes(const int64_t* classes, int64_t batch, int routes) {
  std::vector<int64_t> checked(classes, classes + batch);
  for (int64_t row = 0; row < batch; ++row) {
    if (checked[row] < 0 || checked[row] >= routes) {
      throw std::invalid_argument("class " + std::to_string(checked[row]) + " in row " + std::to_string(row) +
                                  " is out of range for " + std::to_string(routes) + " routes");
    }
  }
  return checked;
}

Surprise::Surprise(const Target& target, const SurpriseModel& model, bool bfloat16)
    : target_(target),
      model_(model),
      form_(bfloat16 && target.multiply_bfloat16 ? Form::kBfloat16 : Form::kDense),
      w1_(target, model.w1, model.hidden, model.width, form_),
      w2_(target, model.w2, model.width, model.hidden, form_),
      bias1_(padded_to_panels(model.bias1, model.layers - 1, model.hidden)),
      b2_(padded_to_panels(model.b2, 1, model.width)),
      scale_(padded_to_panels(model.scale, model.layers - 1, model.width)) {}

void Surprise::run(Values states, const int64_t* classes, int64_t batch, float* terms, int threads) const {
  const std::vector<int64_t> checked = checked_classes(classes, batch, model_.classes);
  const int64_t rows = batch * (model_.layers - 1);
  for_each_block(
      threads_for(threads, 2.0 * rows * model_.width * model_.hidden), rows, kBlockRows,
      [&](int64_t first, int count, int team) { run_block(states, checked.data(), first, count, terms, team); });
}

void Surprise::run_block(Values states, const int64_t* classes, int64_t first, int count, float* terms,
                         int threads) const {
  const int layers = model_.layers, transitions = layers - 1, width = model_.width;
  const int panel_width = w2_.panels() * kPanel, panel_hidden = w1_.panels() * kPanel;
  const bool rounds = form_ == Form::kBfloat16;

  // Each transition reads one state and predicts the next, so a block's states are one stretch of the input.
  const int64_t first_state = first + first / transitions;
  int state_of[kBlockRows], layer_of[kBlockRows];
  for (int row = 0; row < count; ++row) {
    state_of[row] = first + row + (first + row) / transitions - first_state;
    layer_of[row] = (first + row) % transitions;
  }
  const int state_count = state_of[count - 1] + 2;

  TRAJKERN_THREAD_LOCAL(Buffer<float>[2], buffers);
  TRAJKERN_THREAD_LOCAL(Buffer<Word>, rounded_buffer);
  const Rows<float> residuals(buffers[0], state_count, width), hidden(buffers[1], count, model_.hidden);
  const Rows<Word> rounded(rounded_buffer, rounds ? state_count : 0, panel_width / 2);
  parallel_for(threads_for(threads, 4.0 * state_count * width), state_count, [&](int64_t row, int) {
    const int64_t state = first_state + row, route = classes[state / layers] * layers + state % layers;
    target_.subtract(states + state * width, model_.routes + route * width, width, residuals[row]);
    std::fill(residuals[row] + width, residuals[row] + panel_width, 0.f);
    if (rounds) target_.to_bfloat16(residuals[row], panel_width, rounded[row]);
  });

  const auto words = [](float* row) { return reinterpret_cast<Word*>(row); };
  w1_.multiply(
      threads, count, [&](int row) { return rounds ? rounded[state_of[row]] : words(residuals[state_of[row]]); },
      [&](int row, int64_t panel, float* values) {
        const int64_t column = panel * kPanel;
        target_.gelu(values, &bias1_[int64_t{layer_of[row]} * panel_hidden + column],
                     rounds ? values : hidden[row] + column);
        if (rounds) target_.to_bfloat16(values, kPanel, words(hidden[row]) + column / 2);
      });

  RowSums errors(count, w2_.panels());
  w2_.multiply(
      threads, count, [&](int row) { return hidden[row]; },
      [&](int row, int64_t panel, const float* values) {
        const int64_t column = panel * kPanel;
        errors.at(row, panel) = target_.squared_error(values, &b2_[column], residuals[state_of[row] + 1] + column,
                                                      &scale_[int64_t{layer_of[row]} * panel_width + column]);
      });
  for (int row = 0; row < count; ++row) terms[first + row] = errors.total(row);
}

}  // namespace trajkern::cpu
