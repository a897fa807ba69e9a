// Squared distances by direct differences. A pair's distance is the same whatever else is measured with it.
#pragma once

#include <type_traits>

#include "cuda/collectives.cuh"

namespace trajkern::cuda {

__device__ inline void add_squared_gap(float& sum, float a, float b) { sum = fmaf(a - b, a - b, sum); }

__device__ inline void add_squared_gap(float& sum, double a, double b) {
  add_squared_gap(sum, static_cast<float>(a - b), 0.f);
}

__device__ inline void add_squared_gap(float& sum, float4 a, float4 b) {
  add_squared_gap(sum, a.x, b.x), add_squared_gap(sum, a.y, b.y);
  add_squared_gap(sum, a.z, b.z), add_squared_gap(sum, a.w, b.w);
}

// `length` counts elements of the two types, which hold equally many values.
template <class Query, class Row, int Q, int R>
__device__ void add_squared_gaps(float (&sums)[Q * R], const void* all_queries, const int (&queries)[Q],
                                 const void* rows, int row_count, int length) {
  using Common = std::conditional_t<std::is_same_v<Query, Row>, Row, double>;
#pragma unroll(Q* R == 1 ? 8 : 1)
  for (int i = lane_index(); i < length; i += 32) {
    Row row_values[R];
#pragma unroll
    for (int r = 0; r < R; ++r)
      row_values[r] = __ldg(static_cast<const Row*>(rows) + (lesser(r, row_count - 1) * length + i));
#pragma unroll
    for (int q = 0; q < Q; ++q) {
      const Common query = __ldg(static_cast<const Query*>(all_queries) + (queries[q] * length + i));
#pragma unroll
      for (int r = 0; r < R; ++r) add_squared_gap(sums[q * R + r], query, static_cast<Common>(row_values[r]));
    }
  }
}

// A warp measures Q queries against R adjacent rows, of which `row_count` exist. With pair = lane / (32 / (Q * R)), a
// lane gets the distance from query pair / R to row pair % R.
template <int Q, int R>
__device__ float exact_distances(Values all_queries, const int (&queries)[Q], Values rows, int row_count, int width) {
  const void *a = all_queries.data, *b = rows.data;
  float sums[Q * R] = {};
  if (all_queries.wide && rows.wide) {
    add_squared_gaps<double, double, Q, R>(sums, a, queries, b, row_count, width);
  } else if (all_queries.wide) {
    add_squared_gaps<double, float, Q, R>(sums, a, queries, b, row_count, width);
  } else if (rows.wide) {
    add_squared_gaps<float, double, Q, R>(sums, a, queries, b, row_count, width);
  } else if (width % 4 || (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16) {
    add_squared_gaps<float, float, Q, R>(sums, a, queries, b, row_count, width);
  } else {
    add_squared_gaps<float4, float4, Q, R>(sums, a, queries, b, row_count, width / 4);
  }
  return warp_sums(sums);
}

}  // namespace trajkern::cuda
