// Orders a bank's rows so that a panel holds similar ones, which lets the filter rule out whole panels.
#pragma once

#include <cstdint>

namespace trajkern::cpu {

// A row's key is this many of its principal components.
constexpr int kKeyWidth = 64;

// Halves the rows again and again, each group along its widest direction, until a group is one panel.
// `keys` is (count, kKeyWidth), and `order` (count) gets the rows' numbers.
void order_rows(const float* keys, int64_t count, int64_t* order, int threads);

}  // namespace trajkern::cpu
