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

constexpr int kRerankThreads = 256, kResolveThreads = 512;

// A block lowers a query's threshold to the k-th upper bound, and drops the candidates that it rules out. If more than
// `short_list` remain, it chooses leaders.
template <int Threads>
__device__ void tighten(const Queries& queries, int query, unsigned k, unsigned short_list) {
  Progress& progress = queries.progress[query];
  const Candidates list = queries.candidates.of(query);
  unsigned count = progress.count;
  const float earlier = progress.threshold;
  __syncthreads();  // the progress is about to change
  if (earlier == kClosed) return;
  if (count > list.capacity) {
    if (threadIdx.x != 0) return;
    progress.threshold = kClosed, progress.has_leaders = false;
    queries.overflowed[atomicAdd(queries.overflow_count, 1u)] = query;
    return;
  }
  if (count < k) {  // `at_most` has ruled out the others
    if (threadIdx.x == 0) progress.has_leaders = false;
    return;
  }
  const float threshold = fminf(earlier, kth_upper<Threads>(list, count, k));
  count = keep_if<Threads>(list, count, [&](float lower, unsigned) { return lower <= threshold; });
  if (threadIdx.x == 0)
    progress.count = count, progress.threshold = threshold, progress.has_leaders = count > short_list;
  if (count <= short_list) return;
  const unsigned last_leader = kth_smallest<Threads>(count, k, [&](unsigned i) { return list.estimate_key(i); });
  if (threadIdx.x == 0) progress.last_leader = last_leader, progress.farthest_leader = 0;
}

// Replaces the bounds of the leaders, or of all candidates, by distances. A warp looks at `span` candidates at a time.
// A query's list is shared by `parts` blocks.
__device__ inline void rerank(const KnnBank& bank, Values originals, const Queries& queries, int query, int part,
                              int parts, bool leaders_only, int span) {
  Progress& progress = queries.progress[query];
  if (leaders_only ? !progress.has_leaders : progress.threshold == kClosed) return;
  const Candidates list = queries.candidates.of(query);
  const unsigned count = progress.count, last_key = leaders_only ? progress.last_leader : ~0u;
  const unsigned warps = parts * (blockDim.x / 32);
  float farthest = 0;
  for (unsigned first = (warp_index() * parts + part) * span; first < count; first += warps * span) {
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

// A block lowers a query's threshold to the farthest leader, and drops the candidates that it rules out.
template <int Threads>
__device__ void prune(const Queries& queries, int query) {
  Progress& progress = queries.progress[query];
  if (!progress.has_leaders) return;
  const float threshold = fminf(progress.threshold, __uint_as_float(progress.farthest_leader));
  const unsigned count = keep_if<Threads>(queries.candidates.of(query), progress.count,
                                          [&](float lower, unsigned) { return lower <= threshold; });
  if (threadIdx.x == 0) progress.count = count, progress.threshold = threshold;
}

// A bitonic sort. Every exchange puts the lesser key first, so a count need not be padded to a power of two.
template <int Threads>
__device__ void sort_keys(int64_t* keys, unsigned count) {
  for (unsigned run = 1; run < count; run *= 2) {
    for (unsigned gap = run; gap > 0; gap /= 2) {
      __syncthreads();
      for (unsigned i = threadIdx.x; i < count; i += Threads) {
        const unsigned partner = i ^ (gap == run ? 2 * run - 1 : gap);
        if (partner < i || partner >= count) continue;
        const int64_t first = keys[i], second = keys[partner];
        if (second < first) keys[i] = second, keys[partner] = first;
      }
    }
  }
  __syncthreads();
}

// A block writes the answer of a query whose candidates have all been re-ranked.
template <int Threads>
__device__ void finish(const KnnSearch& search, const Queries& queries, int64_t query) {
  const Progress& progress = queries.progress[query];
  const Candidates list = queries.candidates.of(query);
  const unsigned k = search.k, count = progress.finite ? progress.count : 0;
  const float missing = progress.finite ? search.at_most : kNan;
  if (!search.indices) {
    const float kth = count < k ? missing : fminf(kth_upper<Threads>(list, count, k), search.at_most);
    if (threadIdx.x == 0) search.distances[query] = kth;
    return;
  }
  if (count > k) keep_nearest<Threads>(list, count, k);
  int64_t* keys = search.indices + query * k;  // a distance's bits above its row, so that a tie goes to the lower row
  for (unsigned i = threadIdx.x; i < k; i += Threads) {
    const bool found = i < count && list.upper[i] <= search.at_most;
    keys[i] = int64_t{__float_as_uint(found ? list.upper[i] : missing)} << 32 | (found ? list.row[i] : ~0u);
  }
  sort_keys<Threads>(keys, k);
  for (unsigned i = threadIdx.x; i < k; i += Threads) {
    search.distances[query * k + i] = __uint_as_float(keys[i] >> 32);
    keys[i] = static_cast<int32_t>(keys[i]);
  }
}

__global__ void __launch_bounds__(kSelectThreads, 1) tighten_kernel(Queries queries, unsigned k, unsigned short_list) {
  tighten<kSelectThreads>(queries, blockIdx.x, k, short_list);
}

__global__ void __launch_bounds__(kRerankThreads, 3)
    rerank_kernel(KnnBank bank, Values originals, Queries queries, bool leaders_only, int span) {
  rerank(bank, originals, queries, blockIdx.y, blockIdx.x, gridDim.x, leaders_only, span);
}

__global__ void __launch_bounds__(kSelectThreads, 1) prune_kernel(Queries queries) {
  prune<kSelectThreads>(queries, blockIdx.x);
}

__global__ void __launch_bounds__(kSelectThreads, 1) finish_kernel(KnnSearch search, Queries queries) {
  finish<kSelectThreads>(search, queries, blockIdx.x);
}

// All of those steps in one launch, for a few queries that have filtered the whole bank at once and cannot overflow.
__global__ void __launch_bounds__(kResolveThreads, 1)
    resolve_kernel(KnnBank bank, KnnSearch search, Queries queries, int parts, int span) {
  for (int query = blockIdx.x; query < queries.count; query += gridDim.x) {
    tighten<kResolveThreads>(queries, query, search.k, search.k);
    __syncthreads();
  }
  for (int pass = 0; pass < 2; ++pass) {
    const bool leaders_only = pass == 0;
    sync_grid();
    for (int task = blockIdx.x; task < queries.count * parts; task += gridDim.x) {
      rerank(bank, search.queries, queries, task / parts, task % parts, parts, leaders_only, span);
    }
    sync_grid();
    for (int query = blockIdx.x; query < queries.count; query += gridDim.x) {
      if (leaders_only) {
        prune<kResolveThreads>(queries, query);
      } else {
        finish<kResolveThreads>(search, queries, query);
      }
      __syncthreads();
    }
  }
}

}  // namespace trajkern::cuda
