// The inner loops of one instruction set. The ops reach the vector units only through this table.
#pragma once

#include "common/int8_bound.h"

namespace trajkern::cpu {

// Every product is made of tiles: up to kTileRows rows, given by address, times a panel of kPanel columns. A panel is
// laid out (depth, kPanel) in 32-bit words, which hold one float32, two bfloat16 or four 8-bit codes. The layout is the
// same for every instruction set, so a saved bank opens on all of them.
constexpr int kTileRows = 12, kPanel = 32;
using Word = uint32_t;

// Vectors that an inner loop rotates or converts are padded with zeros to a multiple of this.
constexpr int kMaxLanes = 16;

// A bank's codes are stored plus this, since x86 multiplies unsigned bytes by signed ones.
constexpr int kCodeBias = 128;

// The `CodeStats` of a panel's rows. The head is a row's leading principal components, and the tail is the rest.
struct PanelStats {
  float norm2[kPanel];
  struct Part {
    float scale[kPanel], error[kPanel], reach[kPanel];
  } head, tail;
};

struct CodedQuery {
  float norm2;
  float threshold;  // rows that are surely farther are dropped
  struct Part {
    CodeStats<float> stats;
    const Word* codes;
    uint32_t bias;  // what kCodeBias adds to a dot product
  } head, tail;
};

struct CodedPanel {
  const Word *head, *tail;
  int head_words, tail_words;
  const PanelStats* stats;
  float relative_slack;
  int few_rows;  // for one query, this many rows cost less to read than the tails
};

// The rows of a panel that one query could not rule out.
struct alignas(64) Hit {
  float lower[kPanel], upper[kPanel];
  uint32_t rows;  // a bit each
  int query;
  bool bounded;  // if not, the rows are few and should be measured
};

using Multiply = void (*)(const void* const* rows, int count, const Word* panel, int depth, float* tile);

struct Target {
  const char* name;
  int query_levels;  // the largest code that a query may have
  Multiply multiply_floats;
  Multiply multiply_bfloat16;  // null where the instruction set has no such product
  void (*to_bfloat16)(const float* values, int count, Word* pairs);

  void (*subtract)(Values a, Values b, int count, float* difference);
  void (*add_scaled)(const float* values, float scale, int count, float* sums);
  void (*row_means)(const float* values, int64_t rows, int64_t width, float* means);
  // Adds sign(x) * sqrt(|x|) of each value to `sums`. Returns the sum of |x|, which may overflow as float32 does.
  double (*add_roots)(const float* values, int count, float* sums);
  float (*distance)(Values a, Values b, int count);
  // The sum of (values * scale)^2, or of values^2 if `scale` is null.
  float (*sum_squares)(const float* values, const float* scale, int count);
  // These two take one row of a tile.
  void (*gelu)(const float* values, const float* bias, float* activations);
  float (*squared_error)(const float* predictions, const float* bias, const float* targets, const float* scale);

  // Rotates `values` in place and rounds them to codes of at most `levels`, whose sum it also gives.
  CodeStats<float> (*encode)(float* values, int count, int levels, int8_t* codes, int32_t* code_sum);
  // Bounds the distances from queries[ids[0]], ... to a panel's rows. Returns the number of hits.
  int (*filter)(const CodedPanel& panel, const CodedQuery* queries, const int* ids, int count, Hit* hits);
  // For values that are not negative.
  float (*kth_smallest)(const float* values, int64_t count, int64_t k);
};

}  // namespace trajkern::cpu
