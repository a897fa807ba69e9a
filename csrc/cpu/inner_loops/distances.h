// Distances from many queries to a panel's rows, by direct differences. Each is added up in the order of `distance`, so
// it has the same bits, and no answer depends on which of the two measured a row.
#pragma once

#include "cpu/inner_loops/elementwise.h"

namespace trajkern::cpu {
namespace {

constexpr int kDistanceQueries = 3, kDistanceRows = kSumVectors / (2 * kDistanceQueries), kStep = 4 * kLanes;

// Several pairs at once, since the memory delivers more when it is read in several places.
void pair_distances(const float* const* queries, const float* const* rows, int width, float* distances) {
  const int whole = width - width % kLanes;
  double totals[kPairsAtOnce] = {};
  for (int64_t i = 0; i < whole;) {
    Floats sums[kPairsAtOnce][4] = {};
    const auto add = [&](int chain, int64_t at) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairsAtOnce; ++pair) {
        const Floats gap = load(queries[pair] + at) - load(rows[pair] + at);
        sums[pair][chain] = multiply_add(gap, gap, sums[pair][chain]);
      }
    };
    const int64_t end = lesser<int64_t>(whole, i + 60 * kStep);
    for (; i + kStep <= end; i += kStep) add(0, i), add(1, i + kLanes), add(2, i + 2 * kLanes), add(3, i + 3 * kLanes);
    for (; i < end; i += kLanes) add(0, i);
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairsAtOnce; ++pair) {
      totals[pair] += reduce((sums[pair][0] + sums[pair][1]) + (sums[pair][2] + sums[pair][3]), kSum);
    }
  }
  for (int pair = 0; pair < kPairsAtOnce; ++pair) {
    for (int i = whole; i < width; ++i) {
      const double gap = queries[pair][i] - rows[pair][i];
      totals[pair] += gap * gap;
    }
    distances[pair] = static_cast<float>(totals[pair]);
  }
}

// Two of the four chains at a time, which read whole cache lines. Only the first two take what is left after the steps.
template <int Queries, bool IsFirst>
TRAJKERN_INLINE void add_two_chains(const float* const* queries, const float* const* rows, int64_t first, int64_t end,
                                    Floats* totals) {
  Floats sums[2][Queries][kDistanceRows] = {};
  const auto add = [&](int chain, int64_t i) __attribute__((always_inline)) {
    Floats row[kDistanceRows];
#pragma GCC unroll 4
    for (int r = 0; r < kDistanceRows; ++r) row[r] = in_register(load(rows[r] + i));
#pragma GCC unroll 3
    for (int q = 0; q < Queries; ++q) {
      const Floats query = in_register(load(queries[q] + i));
#pragma GCC unroll 4
      for (int r = 0; r < kDistanceRows; ++r) {
        const Floats gap = query - row[r];
        sums[chain][q][r] = multiply_add(gap, gap, sums[chain][q][r]);
      }
    }
  };
  constexpr int kOffset = IsFirst ? 0 : 2 * kLanes;
  int64_t i = first;
  for (; i + kStep <= end; i += kStep) add(0, i + kOffset), add(1, i + kOffset + kLanes);
  for (; IsFirst && i < end; i += kLanes) add(0, i);
#pragma GCC unroll 12
  for (int j = 0; j < Queries * kDistanceRows; ++j) {
    const int q = j / kDistanceRows, r = j % kDistanceRows;
    const Floats both = sums[0][q][r] + sums[1][q][r];
    totals[q * kPanel + r] = IsFirst ? both : totals[q * kPanel + r] + both;
  }
}

// Lane i of the result is `reduce(vectors[i * Stride], kSum)`.
template <int Stride = 1>
TRAJKERN_INLINE Floats reduce_each(const Floats* vectors) {
  if constexpr (Stride == kLanes) {
    return *vectors;
  } else {
    const Floats even = reduce_each<2 * Stride>(vectors), odd = reduce_each<2 * Stride>(vectors + Stride);
    const Ints is_odd = (lane_indices() & Stride) != 0;
    return (is_odd ? odd : even) + swap_lanes<Stride>(is_odd ? even : odd);
  }
}

// For `count` rows, a multiple of kLanes.
template <int Queries>
__attribute__((noinline)) void distance_tile(const float* const* queries, const float* const* rows, int count,
                                             int width, float* distances) {
  const int whole = width - width % kLanes;
  Doubles totals[Queries][kPanel / kLanes];
  for (int q = 0; q < Queries; ++q) {
    for (int v = 0; v < count / kLanes; ++v) totals[q][v] = Doubles{};
  }
  for (int first = 0; first < whole; first += 60 * kStep) {
    const int end = lesser(whole, first + 60 * kStep);
    Floats sums[Queries * kPanel];
    for (int r = 0; r < count; r += kDistanceRows) {
      add_two_chains<Queries, true>(queries, rows + r, first, end, sums + r);
      add_two_chains<Queries, false>(queries, rows + r, first, end, sums + r);
    }
    for (int q = 0; q < Queries; ++q) {
      for (int v = 0; v < count / kLanes; ++v) {
        totals[q][v] += __builtin_convertvector(reduce_each(sums + q * kPanel + v * kLanes), Doubles);
      }
    }
  }
  for (int q = 0; q < Queries; ++q) {
    for (int v = 0; v < count / kLanes; ++v) {
      for (int i = whole; i < width; ++i) {
        Doubles gaps;
        for (int lane = 0; lane < kLanes; ++lane) gaps[lane] = queries[q][i] - rows[v * kLanes + lane][i];
        totals[q][v] += gaps * gaps;
      }
      store(distances + q * kPanel + v * kLanes, __builtin_convertvector(totals[q][v], Floats));
    }
  }
}

void panel_distances(const float* const* queries, int count, const float* const* rows, int width, float* distances) {
  // So many rows stay in the nearest cache while the queries pass.
  int block = kPanel;
  while (block > kLanes && block * width > 4096) block /= 2;
  const int whole = count - count % kDistanceQueries;
  for (int first = 0; whole && first < kPanel; first += block) {
    for (int q = 0; q < whole; q += kDistanceQueries) {
      distance_tile<kDistanceQueries>(queries + q, rows + first, block, width, distances + q * kPanel + first);
    }
  }
  constexpr int kApart = ceil_div(kPanel, kPairsAtOnce);
  for (int first = 0; first < kApart; ++first) {
    for (int q = whole; q < count; ++q) {
      const float *pair_queries[kPairsAtOnce], *pair_rows[kPairsAtOnce];
      float found[kPairsAtOnce];
      const auto row = [=](int pair) { return lesser(first + pair * kApart, kPanel - 1); };
      for (int pair = 0; pair < kPairsAtOnce; ++pair)
        pair_queries[pair] = queries[q], pair_rows[pair] = rows[row(pair)];
      pair_distances(pair_queries, pair_rows, width, found);
      for (int pair = 0; pair < kPairsAtOnce; ++pair) distances[q * kPanel + row(pair)] = found[pair];
    }
  }
}

}  // namespace
}  // namespace trajkern::cpu
