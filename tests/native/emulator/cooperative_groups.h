// Stands in for CUDA's header of this name.
#pragma once

#include "emulator.h"

namespace cooperative_groups {

struct grid_group {
  void sync() const { emulator::sync_grid(); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
