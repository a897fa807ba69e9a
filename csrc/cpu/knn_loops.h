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

// How many words' products are added in 16 bits, where that is quicker. A long run needs a coarser query.
constexpr int kShortRun = kMaxLanes / 4, kLongRun = 2 * kShortRun;
TRAJKERN_INLINE constexpr int64_t recoded_words(int words, int run_words) { return words + ceil_div(words, run_words); }

struct CodedPanel {
  const Word *head, *tail;
  int head_words, tail_words, run_words;
  const PanelStats* stats;
  float relative_slack;  // of the two squared norms
};

// The rows of a panel that one query could not rule out.
struct alignas(64) Hit {
  float lower[kPanel], upper[kPanel];
  uint32_t rows;  // a bit each
  int query;
  bool bounded;  // if not, the rows are few and should be measured
};

// Rounds an encoded part of a query again, from its rotated `values`, into `recoded_words`.
using RecodeQuery = void (*)(const float* values, int count, int run_words, CodedQuery::Part& part, Word* words);

// One query waits for the memory, which delivers more when it is read in this many places at once.
constexpr int kStreams = 4, kPairsAtOnce = 3;

struct KnnLoops {
  int query_levels;  // the largest code that a query may have
  // Rotates `values` in place and rounds them to codes of at most `levels`, whose sum it also gives.
  CodeStats<float> (*encode)(float* values, int count, int levels, int8_t* codes, int32_t* code_sum);
  RecodeQuery recode_query;  // null where `filter` takes the codes as they are
  // Bounds the distances from queries[ids[0]], ... to a panel's rows. Returns the number of hits.
  int (*filter)(const CodedPanel& panel, const CodedQuery* queries, const int* ids, int count, Hit* hits);
  // The same for one query, in short runs, with a hit for each of up to kStreams panels. A panel's tails are not read
  // if its heads leave at most `few_rows`.
  void (*filter_alone)(const CodedPanel* panels, int count, const CodedQuery& query, int few_rows, Hit* hits);
  // These give the bits that `distance` gives: for kPairsAtOnce pairs, and (count, kPanel) for kPanel rows.
  void (*pair_distances)(const float* const* queries, const float* const* rows, int width, float* distances);
  void (*panel_distances)(const float* const* queries, int count, const float* const* rows, int width,
                          float* distances);
  // For values that are not negative.
  float (*kth_smallest)(const float* values, int64_t count, int64_t k);
};

}  // namespace trajkern::cpu
