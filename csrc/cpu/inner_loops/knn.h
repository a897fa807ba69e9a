// Gathers the inner loops of kNN.
#pragma once

#include "cpu/inner_loops/distances.h"
#include "cpu/inner_loops/encode.h"
#include "cpu/inner_loops/filter.h"

namespace trajkern::cpu {
namespace {

constexpr KnnLoops kKnnLoops = {kQueryLevels, encode,         recode_query,    filter,
                                filter_alone, pair_distances, panel_distances, kth_smallest};

}  // namespace
}  // namespace trajkern::cpu
