// Compiled once for each instruction set, with the TRAJKERN_ names below defined by the build.
#include TRAJKERN_SIMD_HEADER
// The inner loops are written over that header.
#include "cpu/inner_loops/elementwise.h"
#include "cpu/inner_loops/knn.h"
#include "cpu/inner_loops/product.h"

namespace trajkern::cpu {

extern const Target TRAJKERN_TARGET = {
    kKnnLoops,
    TRAJKERN_TARGET_NAME,
    multiply<FloatProduct>,
#ifdef TRAJKERN_HAS_BFLOAT16
    multiply<Bfloat16Product>,
    to_bfloat16,
#else
    nullptr,
    nullptr,
#endif
    multiply_doubles,
    subtract,
    add_scaled,
    row_means,
    add_roots,
    distance,
    sum_squares,
    gelu,
    squared_error,
};

}  // namespace trajkern::cpu
