// Runs a formula on each row of a batch. A row's values stay in the cache from the first instruction to the last.
#pragma once

#include <vector>

#include "common/formula.h"

namespace trajkern::cpu {

// Throws unless every instruction stays inside the scratch memory, the constants and arrays of these widths.
void check_formula(const formula::Program& program, int64_t constant_count, const std::vector<int>& array_widths);

void run_formula(const formula::Program& program, const formula::Array* arrays, int64_t batch, int threads);

}  // namespace trajkern::cpu
