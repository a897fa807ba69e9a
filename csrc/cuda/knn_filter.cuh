// The int8 pass over a segment of the bank. A row joins a query's candidates unless its lower bound passes the
// threshold.
#pragma once

#include "cuda/knn_candidates.cuh"
#include "cuda/product.cuh"

namespace trajkern::cuda {

using FilterTile = Tile<2, 2, 1, 4, 8, 4>;  // 128 queries x 128 rows
constexpr int kTileRows = FilterTile::kColumns;

struct Queries {
  int count;
  int8_t* codes;
  CodeStats<float>* stats;
  Progress* progress;
  Candidates candidates;
};

// Tiles are visited with a stride, so that the early ones are a fair sample even of a bank sorted by class.
struct Segment {
  int64_t first, tiles, stride;

  __device__ int64_t first_row(int64_t position) const { return (first + position) * stride % tiles * kTileRows; }
};

// For many queries, where multiplies are the limit. Blocks that share a tile of the bank run together, so it is read
// once.
__global__ void __launch_bounds__(FilterTile::kThreads, 2)
    filter_mma_kernel(KnnBank bank, Queries queries, Segment segment) {
  const int query_tiles = (queries.count + FilterTile::kRows - 1) / FilterTile::kRows;
  const int first_query = blockIdx.x % query_tiles * FilterTile::kRows, lane = lane_index();
  const int64_t first_row = segment.first_row(blockIdx.x / query_tiles);
  const int pitch = padded<int8_t>(bank.width);
  multiply_tile<FilterTile, Int8>({queries.codes, queries.count, pitch, first_query},
                                  {bank.codes, bank.count, pitch, first_row});

  // Each warp takes 32 queries, whose state its lanes hold, against every row of the tile.
  constexpr int kParts = kTileRows / 32;
  CodeStats<float> row_stats[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    row_stats[part] = bank.stats[lesser(first_row + 32 * part + lane, bank.count - 1)];
  const int warp_query = first_query + 32 * warp_index(), own_query = lesser(warp_query + lane, queries.count - 1);
  const CodeStats<float> own_stats = queries.stats[own_query];
  const float own_threshold = queries.progress[own_query].threshold;

  const auto for_each_part = [&](int q, auto visit) {
    const auto from_owner = [q](float value) { return __shfl_sync(kAllLanes, value, q); };
    const CodeStats<float> stats{from_owner(own_stats.norm2), from_owner(own_stats.scale), from_owner(own_stats.error),
                                 from_owner(own_stats.reach)};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int dot = tile_result<FilterTile, Int8>(32 * warp_index() + q, 32 * part + lane);
      visit(part, distance_interval(stats, row_stats[part], static_cast<float>(dot)));
    }
  };

  // Counting first lets the 32 atomics be in flight together.
  unsigned own_masks[kParts] = {}, own_count = 0;
  for (int q = 0; q < lesser(32, queries.count - warp_query); ++q) {
    const float threshold = __shfl_sync(kAllLanes, own_threshold, q);
    if (threshold == kClosed) continue;
    for_each_part(q, [&](int part, Interval<float> bounds) {
      const unsigned mask =
          __ballot_sync(kAllLanes, first_row + 32 * part + lane < bank.count && bounds.lower <= threshold);
      if (lane == q) own_masks[part] = mask, own_count += __popc(mask);
    });
  }
  const unsigned own_slot = own_count ? atomicAdd(&queries.progress[own_query].count, own_count) : 0;

  for (unsigned left = __ballot_sync(kAllLanes, own_count); left; left &= left - 1) {
    const int q = __ffs(left) - 1;
    const Candidates list = queries.candidates.of(warp_query + q);
    unsigned slot = __shfl_sync(kAllLanes, own_slot, q);
    for_each_part(q, [&](int part, Interval<float> bounds) {
      const unsigned mask = __shfl_sync(kAllLanes, own_masks[part], q);
      if (mask >> lane & 1) list.put(slot + rank_in(mask), bounds.lower, bounds.upper, first_row + 32 * part + lane);
      slot += __popc(mask);
    });
  }
}

// For up to `Count` queries, where bytes are the limit. Eight lanes share eight rows, and end with a row each.
template <int Count>
__global__ void __launch_bounds__(kTileRows) filter_dp4a_kernel(KnnBank bank, Queries queries, Segment segment) {
  const int64_t row = segment.first_row(blockIdx.x) + threadIdx.x;
  const int member = threadIdx.x % 8, pitch = padded<int8_t>(bank.width);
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
    int dot = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int total = warp_reduce<8>(sums[q][j], Sum{});
      if (j == member) dot = total;
    }
    const Interval<float> bounds = distance_interval(queries.stats[q], row_stats, static_cast<float>(dot));
    const float threshold = queries.progress[q].threshold;
    const bool passes = row < bank.count && threshold != kClosed && bounds.lower <= threshold;
    const unsigned slot = claim_slot(&queries.progress[q].count, passes);
    if (passes) queries.candidates.of(q).put(slot, bounds.lower, bounds.upper, row);
  }
}

}  // namespace trajkern::cuda
