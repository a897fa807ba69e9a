// Weights packed into panels, and their product with a block of rows.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/threads.h"

namespace trajkern::cpu {

enum class Form { kDense, kUpperTriangular, kBfloat16 };

class PackedMatrix {
 public:
  // `at(column, i)` is the weight of input i in output `column`.
  template <class At>
  PackedMatrix(const Target& target, int64_t columns, int inputs, Form form, At at)
      : multiply_(form == Form::kBfloat16 ? target.multiply_bfloat16 : target.multiply_floats),
        depth_(form == Form::kBfloat16 ? ceil_div(inputs, 2) : inputs),
        triangular_(form == Form::kUpperTriangular),
        offsets_(ceil_div(columns, kPanel) + 1) {
    for (int64_t panel = 0; panel < panels(); ++panel) {
      offsets_[panel + 1] = offsets_[panel] + int64_t{depth_ - first_input(panel)} * kPanel;
    }
    words_.reserve(offsets_.back());
    std::vector<float> weights(round_up(inputs, kMaxLanes));
    std::vector<Word> words(weights.size());
    for (int64_t column = 0; column < panels() * kPanel; ++column) {
      for (int i = 0; i < inputs; ++i) weights[i] = column < columns ? at(column, i) : 0;
      if (form == Form::kBfloat16) {
        target.to_bfloat16(weights.data(), weights.size(), words.data());
      } else {
        std::memcpy(words.data(), weights.data(), weights.size() * sizeof(Word));
      }
      Word* out = words_.data() + offsets_[column / kPanel] + column % kPanel;
      for (int64_t i = first_input(column / kPanel), j = 0; i < depth_; ++i, j += kPanel) out[j] = words[i];
    }
  }

  PackedMatrix(const Target& target, const float* row_major, int64_t columns, int inputs, Form form)
      : PackedMatrix(target, columns, inputs, form,
                     [=](int64_t column, int i) { return row_major[column * inputs + i]; }) {}

  int64_t panels() const { return offsets_.size() - 1; }

  // Calls take(row, panel, values) with each row's kPanel outputs in each panel. `row_at(row)` is its address.
  // With a `chain`, sums are cut into pieces that long, which tightens the bound on their rounding.
  template <class RowAt, class Take>
  void multiply(int threads, int rows, RowAt row_at, Take take, int chain = 1 << 30) const {
    // One tile of rows makes short work of a panel, so a task is then a stretch of them, of about equal weight.
    const int64_t stretches = 4 * int64_t{threads};
    const bool joins = rows <= kTileRows && threads > 1 && stretches < panels();
    const auto first_panel = [&](int64_t task) -> int64_t {
      if (!joins) return task;
      return std::lower_bound(offsets_.begin(), offsets_.end(), offsets_.back() * task / stretches) - offsets_.begin();
    };
    parallel_for(threads, joins ? stretches : panels(), [&](int64_t task, int) {
      for (int64_t panel = first_panel(task), end = first_panel(task + 1); panel < end; ++panel) {
        multiply_panel(panel, rows, row_at, take, chain, threads == 1);
      }
    });
  }

 private:
  template <class RowAt, class Take>
  void multiply_panel(int64_t panel, int rows, RowAt& row_at, Take& take, int chain, bool fetch_next) const {
    const int start = first_input(panel);
    // The first tile would wait for the weights, so the last tiles of a panel share the fetching of the next.
    constexpr int kFetchingRows = kTileRows * kPanel * sizeof(Word) / kLaterBytes;
    const int first_fetching = greater<int64_t>(round_up(rows, kTileRows) - kFetchingRows, kTileRows);
    uintptr_t later = reinterpret_cast<uintptr_t>(words_.data() + offsets_[panel + 1]);
    for (int first = 0; first < rows; first += kTileRows) {
      const int count = lesser(rows - first, kTileRows);
      alignas(64) float tile[kTileRows * kPanel], piece[kTileRows * kPanel];
      for (int i = start; i < depth_; i += chain) {
        const void* inputs[kTileRows];
        for (int r = 0; r < count; ++r) inputs[r] = row_at(first + r) + i;
        const Word* weights = words_.data() + offsets_[panel] + int64_t{i - start} * kPanel;
        const int depth = lesser(chain, depth_ - i);
        const bool fetches = fetch_next && first >= first_fetching;
        multiply_(inputs, count, weights, depth, i == start ? tile : piece, fetches ? later : 0);
        if (fetches) later += int64_t{depth} * kLaterBytes;
        for (int j = 0; i > start && j < count * kPanel; ++j) tile[j] += piece[j];
      }
      for (int r = 0; r < count; ++r) take(first + r, panel, tile + r * kPanel);
    }
  }

  int first_input(int64_t panel) const { return triangular_ ? panel * kPanel : 0; }

  Multiply multiply_;
  int depth_;
  bool triangular_;
  std::vector<int64_t> offsets_;
  Buffer<Word> words_;
};

inline std::vector<float> padded_to_panels(const float* values, int rows, int width) {
  std::vector<float> padded(rows * round_up(width, kPanel));
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(values + row * width, width, &padded[row * round_up(width, kPanel)]);
  return padded;
}

// Each row's total of its sums for each panel, added in a fixed order.
class RowSums {
 public:
  RowSums(int rows, int64_t panels) : rows_(rows), sums_(rows * panels) {}
  float& at(int row, int64_t panel) { return sums_[panel * rows_ + row]; }
  float total(int row) const {
    double sum = 0;
    for (size_t i = row; i < sums_.size(); i += rows_) sum += sums_[i];
    return static_cast<float>(sum);
  }

 private:
  int rows_;
  std::vector<float> sums_;
};

}  // namespace trajkern::cpu
