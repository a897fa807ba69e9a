// The mean over positions of a block's output.
#pragma once

#include "cpu/target.h"

namespace trajkern::cpu {

// Dense values of shape (batch, channels, positions), or with `channels_last` (batch, positions, channels).
struct Maps {
  const float* values;
  int64_t batch, channels, positions;
  bool channels_last;
};

// Writes a row of `channels` means for each input. The rows start `stride` floats apart.
void pool(const Target& target, const Maps& maps, float* means, int64_t stride, int threads);

}  // namespace trajkern::cpu
