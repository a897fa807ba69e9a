// The signed square roots of blocks' states, at unit length, folded to a greatest width and laid side by side.
#pragma once

#include <vector>

#include "cpu/target.h"

namespace trajkern::cpu {

struct State {
  const float* values;  // (batch, columns), with rows `pitch` apart
  int64_t pitch;
  int columns;
};

int64_t folded_width(const std::vector<State>& states, int width);

// `path` is (batch, folded_width).
void fold_roots(const Target& target, const std::vector<State>& states, int64_t batch, int width, float* path,
                int threads);

}  // namespace trajkern::cpu
