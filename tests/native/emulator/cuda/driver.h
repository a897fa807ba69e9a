// Stands in for csrc/cuda/driver.h.
#pragma once

#include "emulator.h"

namespace trajkern::cuda {

using Context = void*;

inline Context current_context() { return emulator::current_context; }
inline void set_current_context(Context context) { emulator::current_context = static_cast<int*>(context); }

}  // namespace trajkern::cuda
