// The int8 filter over one panel of the bank, and the selection of a threshold.
// docs/methods/kernels.md proves the bounds.
#pragma once

#include "cpu/inner_loops/code_product.h"

namespace trajkern::cpu {
namespace {

// The dot product of one part of a query with that part of kLanes rows, and how far off it may be.
struct Estimate {
  Floats value, slack;

  TRAJKERN_INLINE Estimate(const CodedQuery::Part& query, const PanelStats::Part& rows, int first, const Word* dots) {
    const Words unbiased = load<Words>(dots + first) - (kSeenBias ? query.bias : 0);
    value = load(rows.scale + first) * query.stats.scale * __builtin_convertvector(Ints(unbiased), Floats);
    slack =
        multiply_add(load(rows.error + first), splat(query.stats.reach), load(rows.reach + first) * query.stats.error);
  }
};

// The queries that the head could not dismiss, gathered until they fill a tile.
struct Survivors {
  int count = 0;
  int ids[2 * kTileRows];
  alignas(64) Word head_dots[2 * kTileRows][kPanel];
};

// The rows that may be near enough even so, were their tails parallel to the query's.
TRAJKERN_INLINE uint32_t rows_within_reach(const CodedPanel& panel, const CodedQuery& query, const Word* head_dots) {
  // Both sides are halved, and what does not depend on the row is moved to the right.
  const float half = 0.5f * (1 - panel.relative_slack);
  const float limit = 0.5f * (query.threshold + kAbsoluteSlack) - half * query.norm2;
  uint32_t near = 0;
#pragma GCC unroll 4
  for (int i = 0; i < kPanel; i += kLanes) {
    const Estimate head(query.head, panel.stats->head, i, head_dots);
    const Floats most = multiply_add(load(panel.stats->tail.reach + i), splat(query.tail.stats.reach), head.slack);
    near |= not_greater(multiply_add(load(panel.stats->norm2 + i), splat(half), -(head.value + most)), splat(limit))
            << i;
  }
  return near;
}

template <bool HasHead = true>
TRAJKERN_INLINE void bound_rows(const CodedPanel& panel, const CodedQuery& query, const Word* head_dots,
                                const Word* tail_dots, Hit& hit) {
  uint32_t near = 0;
  for (int i = 0; i < kPanel; i += kLanes) {
    Estimate dot(query.tail, panel.stats->tail, i, tail_dots);
    if constexpr (HasHead) {
      const Estimate head(query.head, panel.stats->head, i, head_dots);
      dot.value += head.value, dot.slack += head.slack;
    }
    const Floats norms = load(panel.stats->norm2 + i) + query.norm2,
                 middle = multiply_add(dot.value, splat(-2.f), norms);
    const Floats slack =
        multiply_add(dot.slack, splat(2.f), multiply_add(norms, splat(panel.relative_slack), splat(kAbsoluteSlack)));
    store(hit.lower + i, middle - slack), store(hit.upper + i, middle + slack);
    near |= not_greater(middle - slack, splat(query.threshold)) << i;
  }
  hit.rows = near, hit.bounded = true;
}

TRAJKERN_INLINE void prefetch_stats(const CodedPanel& panel) {
  for (unsigned line = 0; line < sizeof(PanelStats); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(panel.stats) + line);
  }
}

// Multiplies the tails for the last `count` survivors.
Hit* finish_survivors(const CodedPanel& panel, const CodedQuery* queries, Survivors& survivors, int count, Hit* hit) {
  const int first = survivors.count -= count;
  const void* rows[kTileRows] = {};
  alignas(64) Word tail_dots[kTileRows][kPanel];
  for (int r = 0; r < count; ++r) rows[r] = queries[survivors.ids[first + r]].tail.codes;
  multiply_codes(rows, count, panel.tail, panel.tail_words, panel.run_words, tail_dots[0]);

  for (int r = 0; r < count; ++r) {
    hit->query = survivors.ids[first + r];
    bound_rows(panel, queries[hit->query], survivors.head_dots[first + r], tail_dots[r], *hit);
    hit += hit->rows != 0;
  }
  return hit;
}

int filter_without_head(const CodedPanel panel, const CodedQuery* queries, const int* ids, int count, Hit* hits) {
  Hit* next = hits;
  for (int first = 0; first < count; first += kTileRows) {
    const int tile_rows = lesser(count - first, kTileRows);
    const void* rows[kTileRows];
    alignas(64) Word dots[kTileRows][kPanel];
    for (int r = 0; r < tile_rows; ++r) rows[r] = queries[ids[first + r]].tail.codes;
    multiply_codes(rows, tile_rows, panel.tail, panel.tail_words, panel.run_words, dots[0]);
    for (int r = 0; r < tile_rows; ++r) {
      next->query = ids[first + r];
      bound_rows<false>(panel, queries[next->query], nullptr, dots[r], *next);
      next += next->rows != 0;
    }
  }
  return static_cast<int>(next - hits);
}

int filter(const CodedPanel& given, const CodedQuery* queries, const int* ids, int count, Hit* hits) {
  const CodedPanel panel = given;  // a copy, which the stores below cannot alias
  prefetch_stats(panel);
  if (panel.head_words == 0) return filter_without_head(panel, queries, ids, count, hits);
  Hit* next = hits;
  Survivors survivors;
  for (int first = 0; first < count; first += kTileRows) {
    const int tile_rows = lesser(count - first, kTileRows);
    const void* rows[kTileRows];
    alignas(64) Word head_dots[kTileRows][kPanel];
    for (int r = 0; r < tile_rows; ++r) rows[r] = queries[ids[first + r]].head.codes;
    multiply_codes(rows, tile_rows, panel.head, panel.head_words, panel.run_words, head_dots[0]);
    int kept = survivors.count;
    for (int r = 0; r < tile_rows; ++r) {
      const uint32_t near = rows_within_reach(panel, queries[ids[first + r]], head_dots[r]);
      survivors.ids[kept] = ids[first + r];
      for (int i = 0; i < kPanel; i += kLanes) store(survivors.head_dots[kept] + i, load<Words>(head_dots[r] + i));
      kept += near != 0;
    }
    survivors.count = kept;
    if (kept >= kTileRows) next = finish_survivors(panel, queries, survivors, kTileRows, next);
  }
  if (survivors.count > 0) next = finish_survivors(panel, queries, survivors, survivors.count, next);
  return static_cast<int>(next - hits);
}

void filter_alone(const CodedPanel* panels, int count, const CodedQuery& query, int few_rows, Hit* hits) {
  const Word* codes[kStreams] = {};
  alignas(64) Word head_dots[kStreams][kPanel], tail_dots[kStreams][kPanel];
  for (int i = 0; i < count; ++i) codes[i] = panels[i].head, prefetch_stats(panels[i]);
  multiply_streams(query.head.codes, codes, count, panels->head_words, head_dots);
  int survivors[kStreams], kept = 0;
  for (int i = 0; i < count; ++i) {
    hits[i].rows = rows_within_reach(panels[i], query, head_dots[i]), hits[i].bounded = false;
    if (__builtin_popcount(hits[i].rows) > few_rows) codes[kept] = panels[i].tail, survivors[kept++] = i;
  }
  if (kept == 0) return;
  multiply_streams(query.tail.codes, codes, kept, panels->tail_words, tail_dots);
  for (int j = 0; j < kept; ++j) {
    bound_rows(panels[survivors[j]], query, head_dots[survivors[j]], tail_dots[j], hits[survivors[j]]);
  }
}

// Folds the bits of `values`, which order as the values do, with the last vector filled by `padding`.
template <class Step>
TRAJKERN_INLINE Ints fold_bits(const float* values, int64_t count, int32_t padding, Ints state, Step step) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) state = step(state, load<Ints>(values + i));
  if (count >= kLanes) {
    const Ints is_new = lane_indices() >= static_cast<int>(i + kLanes - count);
    return step(state, is_new ? load<Ints>(values + count - kLanes) : splat<Ints>(padding));
  }
  Ints last = splat<Ints>(padding);
  for (; i < count; ++i) last[i] = load<int32_t>(values + i);
  return step(state, last);
}

// By bisection, since counting has no branch to mispredict.
float kth_smallest(const float* values, int64_t count, int64_t k) {
  constexpr int32_t kAbove = 0x7fffffff;
  const auto largest_up_to = [&](int32_t limit) {
    const auto step = [=](Ints best, Ints bits) { return kMax(best, bits & (bits <= limit)); };
    return reduce(fold_bits(values, count, 0, Ints{}, step), kMax);
  };
  int32_t low = reduce(fold_bits(values, count, kAbove, splat<Ints>(kAbove), kMin), kMin);
  int32_t high = k == 1 ? low : largest_up_to(kAbove);
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    const auto step = [=](Ints counts, Ints bits) { return counts - (bits <= middle); };
    const int64_t within = reduce(fold_bits(values, count, kAbove, Ints{}, step), kSum);
    if (within == k) low = high = largest_up_to(middle);
    if (within > k) high = middle;
    if (within < k) low = middle + 1;
  }
  return load<float>(&low);
}

}  // namespace
}  // namespace trajkern::cpu
