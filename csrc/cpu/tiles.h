// The layout that all products share.
#pragma once

#include "common/values.h"

namespace trajkern::cpu {

// Every product is made of tiles: up to kTileRows rows, given by address, times a panel of kPanel columns. A panel is
// laid out (depth, kPanel) in 32-bit words, which hold one float32, two bfloat16 or four 8-bit codes. The layout is the
// same for every instruction set, so a saved bank opens on all of them.
constexpr int kTileRows = 12, kPanel = 32;
using Word = uint32_t;

// Vectors that an inner loop rotates or converts are padded with zeros to a multiple of this.
constexpr int kMaxLanes = 16;

}  // namespace trajkern::cpu
