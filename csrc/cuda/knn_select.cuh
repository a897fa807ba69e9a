// The kernels that shorten the lists of candidates after each segment, and read the answers from them.
//
// The k-th upper bound is about one error bound above the k-th distance. For a far query, whose distances are all
// alike, so loose a threshold lets through a large share of the bank. The leaders are the k candidates with the least
// estimates: re-ranking them gives a threshold that is close to the k-th distance itself.
#pragma once

#include "cuda/knn_candidates.cuh"
#include "cuda/knn_distance.cuh"
#include "cuda/launchers.h"

namespace trajkern::cuda {

constexpr int kRerankThreads = 256;

// One block a query: lowers the threshold to the k-th upper bound, and drops the candidates that it rules out. If more
// than `short_list` remain, it chooses leaders.
__global__ void __launch_bounds__(kSelectThreads, 1) tighten_kernel(Queries queries, unsigned k, unsigned short_list) {
  Progress& progress = queries.progress[blockIdx.x];
  const Candidates list = queries.candidates.of(blockIdx.x);
  unsigned count = progress.count;
  const float earlier = progress.threshold;
  __syncthreads();  // the progress is about to change
  if (earlier == kClosed) return;
  if (count > list.capacity) {
    if (threadIdx.x != 0) return;
    progress.threshold = kClosed, progress.has_leaders = false;
    queries.overflowed[atomicAdd(queries.overflow_count, 1u)] = blockIdx.x;
    return;
  }
  if (count < k) {  // `at_most` has ruled out the others
    if (threadIdx.x == 0) progress.has_leaders = false;
    return;
  }
  const float threshold = fminf(earlier, kth_upper(list, count, k));
  count = keep_if(list, count, [&](float lower, unsigned) { return lower <= threshold; });
  if (threadIdx.x == 0)
    progress.count = count, progress.threshold = threshold, progress.has_leaders = count > short_list;
  if (count <= short_list) return;
  const unsigned last_leader = kth_smallest(count, k, [&](unsigned i) { return list.estimate_key(i); });
  if (threadIdx.x == 0) progress.last_leader = last_leader, progress.farthest_leader = 0;
}

// Replaces the bounds of the leaders, or of all candidates, by distances. A warp looks at `span` candidates at a time.
__global__ void __launch_bounds__(kRerankThreads, 3)
    rerank_kernel(KnnBank bank, Values originals, Queries queries, bool leaders_only, int span) {
  const int query = blockIdx.y;
  Progress& progress = queries.progress[query];
  if (leaders_only ? !progress.has_leaders : progress.threshold == kClosed) return;
  const Candidates list = queries.candidates.of(query);
  const unsigned count = progress.count, last_key = leaders_only ? progress.last_leader : ~0u;
  const unsigned warps = gridDim.x * (kRerankThreads / 32);
  float farthest = 0;
  for (unsigned first = (warp_index() * gridDim.x + blockIdx.x) * span; first < count; first += warps * span) {
    const unsigned i = first + lane_index();
    const bool chosen = lane_index() < span && i < count && list.estimate_key(i) <= last_key;
    const bool unmeasured = chosen && list.lower[i] != list.upper[i];
    const unsigned own_row = unmeasured ? list.row[i] : 0;
    float own_distance = chosen ? list.upper[i] : 0;
    for (unsigned left = __ballot_sync(kAllLanes, unmeasured); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const int64_t row = __shfl_sync(kAllLanes, own_row, owner);
      const float distance = exact_distances<1, 1>(originals, {query}, bank.rows + row * bank.width, 1, bank.width);
      if (lane_index() == owner) own_distance = distance;
    }
    if (unmeasured) list.lower[i] = list.upper[i] = own_distance;
    farthest = fmaxf(farthest, own_distance);
  }
  if (leaders_only && farthest > 0) atomicMax(&progress.farthest_leader, __float_as_uint(farthest));
}

// One block a query: lowers the threshold to the farthest leader, and drops the candidates that it rules out.
__global__ void __launch_bounds__(kSelectThreads, 1) prune_kernel(Queries queries) {
  Progress& progress = queries.progress[blockIdx.x];
  if (!progress.has_leaders) return;
  const float threshold = fminf(progress.threshold, __uint_as_float(progress.farthest_leader));
  const unsigned count = keep_if(queries.candidates.of(blockIdx.x), progress.count,
                                 [&](float lower, unsigned) { return lower <= threshold; });
  if (threadIdx.x == 0) progress.count = count, progress.threshold = threshold;
}

// One block a query, whose candidates have all been re-ranked.
__global__ void __launch_bounds__(kSelectThreads, 1) finish_kernel(KnnSearch search, Queries queries) {
  const int64_t query = blockIdx.x;
  const Progress progress = queries.progress[query];
  const Candidates list = queries.candidates.of(query);
  const unsigned k = search.k, count = progress.finite ? progress.count : 0;
  const float missing = progress.finite ? search.at_most : kNan;
  if (search.kth) {
    const float kth = count < k ? missing : fminf(kth_upper(list, count, k), search.at_most);
    if (threadIdx.x == 0) search.kth[query] = kth;
    return;
  }
  if (count > k) keep_nearest(list, count, k);
  for (unsigned i = threadIdx.x; i < k; i += kSelectThreads) {
    const bool found = i < count && list.upper[i] <= search.at_most;
    const uint64_t distance = __float_as_uint(found ? list.upper[i] : missing);
    search.nearest[query * k + i] = distance << 32 | (found ? list.row[i] : ~0u);
  }
}

}  // namespace trajkern::cuda
