// The inner loops of kNN, and what they read and write.
#pragma once

#include "common/int8_bound.h"
#include "cpu/tiles.h"

namespace trajkern::cpu {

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

struct KnnLoops {
  int query_levels;  // the largest code that a query may have
  // Rotates `values` in place and rounds them to codes of at most `levels`, whose sum it also gives.
  CodeStats<float> (*encode)(float* values, int count, int levels, int8_t* codes, int32_t* code_sum);
  // Bounds the distances from queries[ids[0]], ... to a panel's rows. Returns the number of hits.
  int (*filter)(const CodedPanel& panel, const CodedQuery* queries, const int* ids, int count, Hit* hits);
  // For values that are not negative.
  float (*kth_smallest)(const float* values, int64_t count, int64_t k);
};

}  // namespace trajkern::cpu
