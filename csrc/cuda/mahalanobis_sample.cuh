// What a block does for one sample, in both Mahalanobis kernels.
#pragma once

#include "common/class_bound.h"
#include "cuda/fused.cuh"

namespace trajkern::cuda {

// Float64 scores err by about 1e-15 of a class's squared distance from the centre, which past this could change a
// winner.
constexpr double kMaxExactOffset = 1e10;

struct Outputs {
  float* distances;
  int64_t* classes;
  float* background;
};

// The block writes one padded row of x - mean. Returns this thread's share of its squared norm.
__device__ inline double subtract(Values x, Values mean, int width, float* row) {
  constexpr int kInFlight = 8;
  double norm2 = 0;
  for (int first = threadIdx.x; first < padded<float>(width); first += kInFlight * kFusedThreads) {
    float values[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int i = first + j * kFusedThreads;
      values[j] = i < width ? difference(x, mean, i) : 0;
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int i = first + j * kFusedThreads;
      if (i < padded<float>(width)) row[i] = values[j];
      norm2 += double{values[j]} * values[j];
    }
  }
  return norm2;
}

// The block finds one sample's class. Classes that float32 cannot tell apart are scored again in float64.
// `additions` is the longest chain of float32 additions behind a dot product, beyond those within a slice.
// Inlined, it would make the largest tile spill registers.
static __device__ __noinline__ int nearest_class(const MahalanobisModel& model, Values x, const float* dots, float norm,
                                                 int additions) {
  const auto interval = [&](int c) {
    return class_interval(dots[c], __ldg(model.offsets + c), __ldg(model.weight_norms + c), norm, additions);
  };
  float limit = kInfinity;
#pragma unroll 4
  for (int c = threadIdx.x; c < model.classes; c += kFusedThreads) limit = fminf(limit, interval(c).upper);
  limit = block_reduce(limit, Min{});
  const auto contends = [&](int c) { return c < model.classes && !(interval(c).lower > limit); };

  // Counts the contenders in the high word; if there is one, the low word is its class.
  unsigned long long tally = 0;
#pragma unroll 4
  for (int c = threadIdx.x; c < model.classes; c += kFusedThreads) tally += contends(c) ? (1ull << 32) + c : 0;
  tally = block_reduce(tally, Sum{});
  if (tally >> 32 == 1) return static_cast<int>(tally & 0xffffffffu);

  // The contender for which `offset` and the sum of `term` over the columns are least.
  const auto least = [&](auto offset, auto term) {
    double best = kInfinity;
    int winner = 0;
    for (int first = 32 * warp_index(); first < model.classes; first += kFusedThreads) {
      for (unsigned left = __ballot_sync(kAllLanes, contends(first + lane_index())); left; left &= left - 1) {
        const int c = first + __ffs(left) - 1;
        double score = 0;
#pragma unroll 4
        for (int i = lane_index(); i < model.width; i += 32) score += term(int64_t{c} * model.width + i, i);
        score = warp_reduce(score, Sum{}) + offset(c);
        if (score < best) best = score, winner = c;
      }
    }
    return block_reduce(best == block_reduce(best, Min{}) ? winner : model.classes - 1, Min{});
  };
  const double* weights = model.exact_weights;
  const int winner = least([&](int c) { return model.exact_offsets[c]; },
                           [&](int64_t at, int i) { return weights[at] * (x[i] - model.centre[i]); });
  if (!(model.exact_offsets[winner] > kMaxExactOffset)) return winner;
  // Each one's gap to the winner, taken about the midpoint of their means, squares nothing large.
  const int64_t own = int64_t{winner} * model.width;
  return least([](int) { return 0.0; },
               [&](int64_t at, int i) {
                 return (weights[at] - weights[own + i]) * ((x[i] - model.means[at]) + (x[i] - model.means[own + i]));
               });
}

// The block returns `distance`, which is |factor * (x - mean)|^2 in float32, unless the terms of that product are over
// 1,000 times its root. Then x lies far along a direction that the factor ignores, and float64 whitens it again.
static __device__ __noinline__ float without_leak(ExactFactor factor, int rank, int width, Values x, Values mean,
                                                  float distance) {
  double terms2 = 0;
  for (int i = threadIdx.x; i < width; i += kFusedThreads) {
    const double size = (x[i] - mean[i]) * __ldg(factor.column_norms + i);
    terms2 += size * size;
  }
  if (!(block_reduce(terms2, Sum{}) > 1e6 * distance)) return distance;
  double total = 0;
  for (int row = warp_index(); row < rank; row += kFusedThreads / 32) {
    const double* entries = factor.entries + int64_t{row} * width;
    double sum = 0;
    for (int i = row + lane_index(); i < width; i += 32) sum += entries[i] * (x[i] - mean[i]);
    sum = warp_reduce(sum, Sum{});
    total += sum * sum;
  }
  return static_cast<float>(block_reduce(lane_index() == 0 ? total : 0, Sum{}));
}

// The block does that for both of a sample's distances, and stores them.
__device__ inline void store_distances(const MahalanobisModel& model, Values x, int64_t winner, float distance,
                                       float background, const Outputs& out, int64_t sample) {
  if (model.exact_factor.entries) {
    distance =
        without_leak(model.exact_factor, model.rank, model.width, x, model.means + winner * model.width, distance);
  }
  if (out.background && model.exact_background.entries) {
    background =
        without_leak(model.exact_background, model.background_rank, model.width, x, {model.centre, true}, background);
  }
  if (threadIdx.x != 0) return;
  out.distances[sample] = distance;
  if (out.background) out.background[sample] = background;
}

}  // namespace trajkern::cuda
