// Gathers the inner loops of kNN.
#pragma once

#include "cpu/inner_loops/encode.h"
#include "cpu/inner_loops/filter.h"

namespace trajkern::cpu {
namespace {

constexpr KnnLoops kKnnLoops = {kQueryLevels, encode, filter, kth_smallest};

}  // namespace
}  // namespace trajkern::cpu
