#pragma once

#include <vector>

#include "cpu/target.h"

namespace trajkern::cpu {

// The instruction sets that were built and that this processor runs, fastest first.
std::vector<const Target*> available_targets();

}  // namespace trajkern::cpu
