// Each query's list of rows that may be among its k nearest, and a block's ways to select from it.
#pragma once

#include "common/int8_bound.h"
#include "cuda/collectives.cuh"

namespace trajkern::cuda {

// A cache line each, so that the queries' atomics do not queue behind one another.
struct alignas(128) Progress {
  unsigned count;   // past the capacity, candidates were lost, and the query is answered by the full scan
  float threshold;  // at least the k-th distance, or `at_most`; kClosed stops further candidates
  bool finite;
  bool has_leaders;
  unsigned last_leader;      // the greatest `estimate_key` of a leader
  unsigned farthest_leader;  // the bits of the greatest distance of a leader
};
constexpr float kClosed = -kInfinity;

// The bounds of a candidate's distance. They are equal once it has been re-ranked, and never before.
struct Candidates {
  float* lower;
  float* upper;
  unsigned* row;
  unsigned capacity;

  __device__ Candidates of(int query) const {
    const int64_t offset = int64_t{query} * capacity;
    return {lower + offset, upper + offset, row + offset, capacity};
  }

  __device__ void put(unsigned slot, float low, float high, unsigned bank_row) const {
    if (slot >= capacity) return;
    // Bounds are compared by their bits, which needs them not to be negative.
    lower[slot] = low > 0 ? low : 0;
    upper[slot] = high;
    row[slot] = bank_row;
  }

  // Orders candidates by the middle of their bounds.
  __device__ unsigned estimate_key(unsigned slot) const { return __float_as_uint(lower[slot] + upper[slot]); }
};

// The state of one search.
struct Queries {
  int count;
  int8_t* codes;
  CodeStats<float>* stats;
  Progress* progress;
  Candidates candidates;
  unsigned* overflow_count;
  int* overflowed;  // the queries whose candidates did not fit
};

// Reserves a slot for each lane that wants one, with one atomic for the warp.
__device__ inline unsigned claim_slot(unsigned* count, bool wanted) {
  const unsigned mask = __ballot_sync(kAllLanes, wanted);
  if (!mask) return 0;
  const unsigned first = lane_index() == 0 ? atomicAdd(count, static_cast<unsigned>(__popc(mask))) : 0;
  return __shfl_sync(kAllLanes, first, 0) + rank_in(mask);
}

// The functions below are for a block of `Threads` threads, by default the most that a block can have.
constexpr int kSelectThreads = 1024;
constexpr int kDigits = 1 << 11;
constexpr int kSelectInFlight = 8;

struct SelectStorage {
  unsigned histogram[kDigits];
  unsigned warp_totals[kSelectThreads / 32];
  unsigned digit, rank, kept;
};

__device__ inline SelectStorage& select_storage() { return *reinterpret_cast<SelectStorage*>(shared_memory()); }

// The k-th smallest of key(0), ..., key(count - 1), by a radix select over 11, 11 and 10 bits.
template <int Threads = kSelectThreads, class Key>
__device__ unsigned kth_smallest(unsigned count, unsigned k, Key key) {
  SelectStorage& shared = select_storage();
  constexpr int kOwnDigits = kDigits / Threads;
  unsigned* own_counts = shared.histogram + kOwnDigits * threadIdx.x;
  unsigned prefix = 0, known_bits = 0;
  for (int top = 32; top > 0; top -= 11) {
    const int shift = greater(top - 11, 0);
    for (int j = 0; j < kOwnDigits; ++j) own_counts[j] = 0;
    __syncthreads();
    for (unsigned first = threadIdx.x; first < count; first += kSelectInFlight * Threads) {
      unsigned keys[kSelectInFlight];
#pragma unroll
      for (int j = 0; j < kSelectInFlight; ++j) keys[j] = key(lesser(first + j * Threads, count - 1));
#pragma unroll
      for (int j = 0; j < kSelectInFlight; ++j) {
        if (first + j * Threads < count && (keys[j] & known_bits) == prefix) {
          atomicAdd(&shared.histogram[(keys[j] & ~known_bits) >> shift], 1u);
        }
      }
    }
    __syncthreads();

    unsigned through = 0;
    for (int j = 0; j < kOwnDigits; ++j) through += own_counts[j];
    for (int step = 1; step < 32; step *= 2) {
      const unsigned earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane_index() >= step) through += earlier;
    }
    if (lane_index() == 31) shared.warp_totals[warp_index()] = through;
    __syncthreads();
    through += warp_reduce(lane_index() < warp_index() ? shared.warp_totals[lane_index()] : 0, Sum{});
    for (int j = kOwnDigits - 1; j >= 0; --j) {
      const unsigned before = through - own_counts[j];
      if (before < k && k <= through) shared.digit = kOwnDigits * threadIdx.x + j, shared.rank = k - before;
      through = before;
    }
    __syncthreads();
    prefix |= shared.digit << shift;
    known_bits = ~0u << shift;
    k = shared.rank;
  }
  return prefix;
}

template <int Threads = kSelectThreads>
__device__ float kth_upper(const Candidates& list, unsigned count, unsigned k) {
  return __uint_as_float(kth_smallest<Threads>(count, k, [&](unsigned i) { return __float_as_uint(list.upper[i]); }));
}

// Moves the candidates for which keep(lower, row) holds to the front, and returns how many they are.
template <int Threads = kSelectThreads, class Keep>
__device__ unsigned keep_if(const Candidates& list, unsigned count, Keep keep) {
  SelectStorage& shared = select_storage();
  __syncthreads();  // an earlier call's total is still being read
  if (threadIdx.x == 0) shared.kept = 0;
  for (unsigned first = 0; first < count; first += kSelectInFlight * Threads) {
    float lower[kSelectInFlight] = {}, upper[kSelectInFlight] = {};
    unsigned row[kSelectInFlight] = {};
#pragma unroll
    for (int j = 0; j < kSelectInFlight; ++j) {
      const unsigned i = first + j * Threads + threadIdx.x;
      if (i < count) lower[j] = list.lower[i], upper[j] = list.upper[i], row[j] = list.row[i];
    }
    __syncthreads();  // the writes below land on what has just been read
#pragma unroll
    for (int j = 0; j < kSelectInFlight; ++j) {
      if (first + j * Threads >= count) break;
      const bool kept = first + j * Threads + threadIdx.x < count && keep(lower[j], row[j]);
      const unsigned slot = claim_slot(&shared.kept, kept);
      if (kept) list.put(slot, lower[j], upper[j], row[j]);
    }
  }
  __syncthreads();
  return shared.kept;
}

// Leaves the k nearest of `count` re-ranked candidates at the front of the list, and returns the k-th distance.
template <int Threads = kSelectThreads>
__device__ float keep_nearest(const Candidates& list, unsigned count, unsigned k) {
  const float kth = kth_upper<Threads>(list, count, k);
  count = keep_if<Threads>(list, count, [&](float distance, unsigned) { return distance <= kth; });
  if (count == k) return kth;
  const unsigned last_tied =
      kth_smallest<Threads>(count, k, [&](unsigned i) { return list.upper[i] < kth ? 0 : list.row[i]; });
  keep_if<Threads>(list, count, [&](float distance, unsigned row) { return distance < kth || row <= last_tied; });
  return kth;
}

}  // namespace trajkern::cuda
