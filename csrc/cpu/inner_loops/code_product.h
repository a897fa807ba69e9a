// The product of queries' codes with a panel's. docs/methods/kernels.md says why the 16-bit sums are exact.
#pragma once

#include "cpu/inner_loops/elementwise.h"
#include "cpu/inner_loops/product.h"

namespace trajkern::cpu {
namespace {

#ifndef TRAJKERN_HAS_PAIR_PRODUCTS

struct WordProduct {
  using Sums = Words;
  static constexpr int kRows = kCodeRows;
  static TRAJKERN_INLINE Words add(Words sums, Words column, const void* row) {
    return add_code_products(sums, column, splat<Words>(load<Word>(row)));
  }
};

TRAJKERN_INLINE void multiply_codes(const void* const* rows, int count, const Word* panel, int depth, int, Word* tile) {
  multiply<WordProduct>(rows, count, panel, depth, tile);
}

constexpr RecodeQuery recode_query = nullptr;

// Adds the products of one query's short run, from word `first` on, to its `dots`.
TRAJKERN_INLINE void add_short_run(const Word* query, const Word* panel, int64_t first, Word* dots) {
#pragma GCC unroll 8
  for (int i = 0; i < kPanel; i += kLanes) {
    Words sums = load<Words>(dots + i);
#pragma GCC unroll 4
    for (int step = 0; step < kShortRun; ++step) {
      sums = WordProduct::add(sums, load<Words>(panel + (first + step) * kPanel + i), query + first + step);
    }
    store(dots + i, sums);
  }
}

#else

// Widening each product to 32 bits takes a second multiplication. So the products of a run of words are added in 16
// bits, in one sum for the words' low pairs of codes and one for their high pairs. A query's run starts with a word of
// two starting values, which cancel the bank's bias modulo 2^16.
void recode_query(const float* values, int count, int run_words, CodedQuery::Part& part, Word* words) {
  // The bank's codes are at most 127 in size, so a sum fits 16 bits if the query's sizes add up to 258. With the bias
  // they are at most 255, so a pair does not saturate if its sizes add up to 128. Rounding adds a half to each size.
  const int run = 4 * run_words;
  const float most_in_pair = 126.9f, most_in_all = INT32_MAX / 128;  // the runs' total must fit 32 bits
  const float most_in_run = lesser(257.9f, most_in_all / (2 * ceil_div(count, run) + 1)) - run_words;
  const Ints is_high = (lane_indices() & 2) != 0;
  const bool is_coded = part.stats.scale > 0;
  float scale = 0;
  for (int first = 0; is_coded && first < count; first += run) {
    Floats sizes = {}, pairs = {};
    for (int i = first; i < lesser(first + run, count); i += kLanes) {
      const Floats size = magnitude(load(values + i));
      sizes += size, pairs = kMax(pairs, size + swap_lanes<1>(size));
    }
    const float most = greater(reduce(is_high ? sizes : Floats{}, kSum), reduce(is_high ? Floats{} : sizes, kSum));
    scale = greater(scale, greater(most / most_in_run, reduce(pairs, kMax) / most_in_pair));
  }
  const float inverse = is_coded ? 1 / scale : 0;
  double error2 = 0;
  part.codes = words, part.bias = 0;
  for (int first = 0; first < count; first += run, words += run_words + 1) {
    Ints sums = {};
    Floats errors = {};
    for (int i = first; i < lesser(first + run, count); i += kLanes) {
      const Floats exact = is_coded ? load(values + i) : Floats{};
      const Floats rounded = (exact * inverse + kRounder) - kRounder, error = exact - rounded * scale;
      const Ints code = __builtin_convertvector(rounded, Ints);
      store(words + 1 + (i - first) / 4, __builtin_convertvector(code, Bytes));
      sums += code, errors = multiply_add(error, error, errors);
    }
    const Word low = reduce(sums & ~is_high, kSum), high = reduce(sums & is_high, kSum);
    words[0] = (-low * kCodeBias & 0xffff) | -high * kCodeBias << 16;
    error2 += reduce(errors, kSum);
  }
  if (is_coded) part.stats = code_stats(part.stats.norm2, scale, error2);
}

// Adds one run of `Steps` words, for `Pairs` pairs of vectors across.
template <int Rows, int Pairs, int Steps, bool Prefetch = (Rows < kCodeRows)>
TRAJKERN_INLINE void add_run(const Word* const* rows, int64_t run, const Word* columns, Word* tile) {
  Words sums[Rows][2 * Pairs];
#pragma GCC unroll 8
  for (int i = 0; i < Rows * 2 * Pairs; ++i) {
    sums[i / (2 * Pairs)][i % (2 * Pairs)] = splat<Words>(rows[i / (2 * Pairs)][run]);
  }
#pragma GCC unroll 8
  for (int step = 0; step < Steps; ++step, columns += kPanel) {
#pragma GCC unroll 2
    for (int v = 0; v < 2 * Pairs; v += 2) {
      if (Prefetch) prefetch_ahead(columns + v * kLanes);
      const Words left = load<Words>(columns + v * kLanes), right = load<Words>(columns + (v + 1) * kLanes);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        add_pair_products(sums[r][v], sums[r][v + 1], left, right, splat<Words>(rows[r][run + 1 + step]));
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows * 2 * Pairs; ++i) {
    Word* total = tile + i / (2 * Pairs) * kPanel + i % (2 * Pairs) * kLanes;
    store(total, load<Words>(total) + add_halves(sums[i / (2 * Pairs)][i % (2 * Pairs)]));
  }
}

template <int Rows>
__attribute__((noinline)) void multiply_code_rows(const void* const* given, const Word* panel, int depth, int run_words,
                                                  Word* tile) {
  constexpr int kPairs = Rows <= 2 ? 2 : 1;
  const Word* rows[Rows];
  for (int r = 0; r < Rows; ++r) rows[r] = static_cast<const Word*>(given[r]);
#pragma GCC unroll 16
  for (int i = 0; i < Rows * kPanel; i += kLanes) store(tile + i, Words{});
  for (int first = 0; first < kPanel; first += 2 * kPairs * kLanes) {
    const Word* columns = panel + first;
    int64_t run = 0;
    int left = depth;
    for (; run_words == kLongRun && left >= kLongRun;
         left -= kLongRun, run += kLongRun + 1, columns += kLongRun * kPanel) {
      add_run<Rows, kPairs, kLongRun>(rows, run, columns, tile + first);
    }
    for (; left > 0; left -= kShortRun, run += kShortRun + 1, columns += kShortRun * kPanel) {
      add_run<Rows, kPairs, kShortRun>(rows, run, columns, tile + first);
    }
  }
}

template <int Rows = kCodeRows>
void multiply_codes(const void* const* rows, int count, const Word* panel, int depth, int run_words, Word* tile) {
  for (; count >= Rows; count -= Rows, rows += Rows, tile += Rows * kPanel) {
    multiply_code_rows<Rows>(rows, panel, depth, run_words, tile);
  }
  if constexpr (Rows > 1) {
    if (count > 0) multiply_codes<Rows - 1>(rows, count, panel, depth, run_words, tile);
  }
}

TRAJKERN_INLINE void add_short_run(const Word* query, const Word* panel, int64_t first, Word* dots) {
  add_run<1, 2, kShortRun, false>(&query, recoded_words(first, kShortRun), panel + first * kPanel, dots);
}

#endif

// One query times several panels, a little of each in turn.
void multiply_streams(const Word* query, const Word* const* panels, int count, int depth, Word (*dots)[kPanel]) {
  for (int i = 0; i < count * kPanel; i += kLanes) store(dots[i / kPanel] + i % kPanel, Words{});
  for (int64_t first = 0; first < depth; first += kShortRun) {
    for (int i = 0; i < count; ++i) add_short_run(query, panels[i], first, dots[i]);
  }
}

}  // namespace
}  // namespace trajkern::cpu
