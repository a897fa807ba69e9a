// The int8 pass over a segment of the bank. A row joins a query's candidates unless its lower bound passes the
// threshold.
#pragma once

#include "cuda/knn_candidates.cuh"
#include "cuda/product.cuh"

namespace trajkern::cuda {

using FilterTile0 = Tile<1, 4, 1, 2, 4, 4>;  // 32 queries x 128 rows
using FilterTile1 = Tile<2, 2, 1, 4, 8, 4>;  // 128 x 128
using FilterTile2 = Tile<4, 2, 1, 4, 8, 4>;  // 256 x 128
using FilterTiles = TileList<FilterTile0, FilterTile1, FilterTile2>;
static_assert(FilterTiles::kCount == kFilterTileCount);
constexpr int kTileRows = 128;

// Tiles are visited with a stride, so that the early ones are a fair sample even of a bank sorted by class.
struct Segment {
  int64_t first, tiles, stride;

  __device__ int64_t first_row(int64_t position) const { return (first + position) * stride % tiles * kTileRows; }
};

// Returns value(index) by a tree of selections, since an index that is not a constant would move registers to memory.
template <int Count, int First = 0, class Value>
__device__ int pick(int index, Value value) {
  if constexpr (Count == 1) {
    return value(First);
  } else {
    const int low = pick<Count / 2, First>(index, value), high = pick<Count / 2, First + Count / 2>(index, value);
    return index & Count / 2 ? high : low;
  }
}

// For many queries, where multiplies are the limit. Blocks that share a tile of the bank run together, so it is read
// once. The dot products never leave the registers.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 256 / Shape::kThreads)
    filter_mma_kernel(KnnBank bank, Queries queries, Segment segment) {
  static_assert(Shape::kColumns == kTileRows);
  const int query_tiles = (queries.count + Shape::kRows - 1) / Shape::kRows;
  const int first_query = blockIdx.x % query_tiles * Shape::kRows, pitch = padded<int8_t>(bank.width);
  const unsigned first_row = segment.first_row(blockIdx.x / query_tiles), last_row = bank.count - 1;
  int dots[Shape::kFragsM][Shape::kFragsN][4] = {};
  multiply_tile<Shape>(dots, {queries.codes, queries.count, pitch, first_query},
                       {bank.codes, bank.count, pitch, first_row});

  // This thread has the dot products of its queries q with its rows r.
  constexpr int kOwnQueries = 2 * Shape::kFragsM, kOwnRows = 2 * Shape::kFragsN;
  const auto query_of = [&](int q) { return first_query + Shape::warp_row() + result_row(q / 2, q % 2 * 2); };
  const auto row_of = [&](unsigned r) { return first_row + Shape::warp_column() + result_column(r / 2, r % 2); };
  const auto dot_of = [&](int q, int r) { return dots[q / 2][r / 2][q % 2 * 2 + r % 2]; };
  CodeStats<float> stats[kOwnQueries];
  float thresholds[kOwnQueries];
#pragma unroll
  for (int q = 0; q < kOwnQueries; ++q) {
    const int query = lesser(query_of(q), queries.count - 1);
    stats[q] = queries.stats[query];
    thresholds[q] = query == query_of(q) ? queries.progress[query].threshold : kClosed;
  }

  unsigned passing[kOwnQueries] = {}, existing = 0, slots[kOwnQueries];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const CodeStats<float> row_stats = bank.stats[lesser(row_of(r), last_row)];
    if (row_of(r) <= last_row) existing |= 1u << r;
#pragma unroll
    for (int q = 0; q < kOwnQueries; ++q) {
      if (distance_interval(stats[q], row_stats, static_cast<float>(dot_of(q, r))).lower <= thresholds[q])
        passing[q] |= 1u << r;
    }
  }
  // A loop of their own lets the atomics be in flight together.
#pragma unroll
  for (int q = 0; q < kOwnQueries; ++q) {
    passing[q] &= thresholds[q] == kClosed ? 0 : existing;
    slots[q] = passing[q] ? atomicAdd(&queries.progress[query_of(q)].count, __popc(passing[q])) : 0;
  }
#pragma unroll
  for (int q = 0; q < kOwnQueries; ++q) {
    for (unsigned left = passing[q]; left; left &= left - 1) {
      const int r = __ffs(left) - 1;
      const float dot = pick<kOwnRows>(r, [&](int i) { return dot_of(q, i); });
      const Interval<float> bounds = distance_interval(stats[q], bank.stats[row_of(r)], dot);
      queries.candidates.of(query_of(q)).put(slots[q]++, bounds.lower, bounds.upper, row_of(r));
    }
  }
}

// For up to `Count` queries, where bytes are the limit. Eight lanes share eight rows, and end with a row each.
template <int Count>
__global__ void __launch_bounds__(kTileRows) filter_dp4a_kernel(KnnBank bank, Queries queries, Segment segment) {
  const int64_t row = segment.first_row(blockIdx.x) + threadIdx.x;
  const int member = threadIdx.x % 8, pitch = padded<int8_t>(bank.width);
  bool any_open = false;
#pragma unroll
  for (int q = 0; q < Count; ++q) any_open |= queries.progress[lesser(q, queries.count - 1)].threshold != kClosed;
  if (!any_open) return;

  int sums[Count][8] = {};
#pragma unroll 2
  for (int byte = 16 * member; byte < pitch; byte += 16 * 8) {
    int4 codes[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      codes[j] =
          __ldg(reinterpret_cast<const int4*>(bank.codes + lesser(row - member + j, bank.count - 1) * pitch + byte));
    }
#pragma unroll
    for (int q = 0; q < Count; ++q) {
      const int4 query =
          __ldg(reinterpret_cast<const int4*>(queries.codes + lesser(q, queries.count - 1) * pitch + byte));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        sums[q][j] = __dp4a(codes[j].x, query.x, __dp4a(codes[j].y, query.y, sums[q][j]));
        sums[q][j] = __dp4a(codes[j].z, query.z, __dp4a(codes[j].w, query.w, sums[q][j]));
      }
    }
  }

  const CodeStats<float> row_stats = bank.stats[lesser(row, bank.count - 1)];
#pragma unroll
  for (int q = 0; q < Count; ++q) {
    if (q >= queries.count) break;
    const int dot = warp_sums<8>(sums[q]);
    const Interval<float> bounds = distance_interval(queries.stats[q], row_stats, static_cast<float>(dot));
    const float threshold = queries.progress[q].threshold;
    const bool passes = row < bank.count && threshold != kClosed && bounds.lower <= threshold;
    const unsigned slot = claim_slot(&queries.progress[q].count, passes);
    if (passes) queries.candidates.of(q).put(slot, bounds.lower, bounds.upper, row);
  }
}

}  // namespace trajkern::cuda
