// The full float32 scan, for the queries whose candidates did not fit. The whole grid does it for all of them at once.
#pragma once

#include "cuda/knn_candidates.cuh"
#include "cuda/knn_distance.cuh"
#include "cuda/launchers.h"

namespace trajkern::cuda {

// A warp measures this many queries against this many rows. Four adjacent warps take the same queries and the next
// four the same rows, so that a block finds most of what it reads in its cache.
constexpr int kScanQueries = 4, kScanRows = 8, kScanWarpsPerQuery = 4, kScanThreads = 512;
static_assert(kScanQueries * kScanRows == 32, "each lane ends with one distance");

// Lists the rows from `first` to `end` that beat each query's k-th distance so far. The first pass lists every row.
__device__ inline void scan_rows(const KnnBank& bank, Values originals, const Queries& queries, unsigned overflows,
                                 unsigned first, unsigned end) {
  constexpr int kWarps = kScanThreads / 32;
  const unsigned query_groups = (overflows + kScanQueries - 1) / kScanQueries;
  for (unsigned task = blockIdx.x * kWarps + warp_index();; task += gridDim.x * kWarps) {
    const unsigned team = task / kScanWarpsPerQuery, first_query = team % query_groups * kScanQueries;
    const unsigned first_row =
        first + (team / query_groups * kScanWarpsPerQuery + task % kScanWarpsPerQuery) * kScanRows;
    if (first_row >= end) return;
    int query_group[kScanQueries];
#pragma unroll
    for (int q = 0; q < kScanQueries; ++q) query_group[q] = queries.overflowed[lesser(first_query + q, overflows - 1)];
    const float distance = exact_distances<kScanQueries, kScanRows>(
        originals, query_group, bank.rows + int64_t{first_row} * bank.width, end - first_row, bank.width);

    const unsigned own = first_query + lane_index() / kScanRows, row = first_row + lane_index() % kScanRows;
    if (own >= overflows || row >= end) continue;
    const int query = queries.overflowed[own];
    Progress& progress = queries.progress[query];
    // A tie goes to the lower row, which is already on the list.
    if (first == 0 || distance < progress.threshold) {
      queries.candidates.of(query).put(first == 0 ? row : atomicAdd(&progress.count, 1u), distance, distance, row);
    }
  }
}

// Leaves each overflowed query with its k nearest rows. No pass has more rows than a list has room for.
__global__ void __launch_bounds__(kScanThreads, 1) scan_kernel(KnnBank bank, KnnSearch search, Queries queries) {
  const unsigned overflows = *queries.overflow_count, k = search.k;
  if (overflows == 0) return;
  if (search.overflows && blockIdx.x == 0 && threadIdx.x == 0) atomicAdd(search.overflows, overflows);
  unsigned first = 0, end = lesser(greater(search.first_segment, search.k), search.capacity);
  while (first < end) {
    scan_rows(bank, search.queries, queries, overflows, first, end);
    sync_grid();
    for (unsigned i = blockIdx.x; i < overflows; i += gridDim.x) {
      const int query = queries.overflowed[i];
      Progress& progress = queries.progress[query];
      if (first > 0 && progress.count == k) continue;
      const float kth = keep_nearest<kScanThreads>(queries.candidates.of(query), first == 0 ? end : progress.count, k);
      if (threadIdx.x == 0) progress.count = k, progress.threshold = kth;
    }
    sync_grid();
    first = end;
    end = lesser(bank.count, first + lesser<int64_t>(3 * int64_t{first}, search.capacity - k));
  }
}

}  // namespace trajkern::cuda
