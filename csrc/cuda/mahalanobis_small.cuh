// Mahalanobis for a few samples, where the time goes on latency and not on multiplies.
//
// One pass multiplies x - centre by the class weights and by the factors, each cut into parts so that the whole GPU
// reads them at once. After one barrier, a block for each sample adds up the parts, finds the class, and subtracts its
// whitened mean.
#pragma once

#include "cuda/mahalanobis_sample.cuh"

namespace trajkern::cuda {

constexpr int kMaxSmallBatch = 32;
// A block's part of a matrix: 16 rows for each warp, and a column for each thread.
constexpr int kPartRows = kFusedThreads / 2, kPartColumns = kFusedThreads, kSliceColumns = kSliceBytes / 4;
// The extra slice keeps adjacent samples on different banks.
constexpr int kSamplePitch = kPartColumns + kSliceColumns;
constexpr int kSmallBatchSharedBytes = kMaxSmallBatch * kSamplePitch * 4;

// One of the three matrices. Its products with a sample are kept from `offset` on.
struct Matrix {
  const float* data;
  int rows, offset;
  bool triangular;

  TRAJKERN_INLINE int parts_in(int strip) const {
    return ((triangular ? lesser(rows, (strip + 1) * kPartColumns) : rows) + kPartRows - 1) / kPartRows;
  }
};
enum { kClassWeights, kFactor, kBackgroundFactor };

TRAJKERN_INLINE Matrix matrix_of(const MahalanobisModel& model, int which) {
  if (which == kClassWeights) return {model.weights, model.classes, 0, false};
  if (which == kFactor) return {model.factor, model.rank, model.classes, true};
  return {model.background_factor, model.background_rank, model.classes + model.rank, true};
}

// A strip is the columns that a part spans.
TRAJKERN_INLINE int strip_count(const MahalanobisModel& model) {
  return (model.width + kPartColumns - 1) / kPartColumns;
}

inline int small_batch_tasks(const MahalanobisModel& model, bool with_background) {
  int tasks = 0;
  for (int which = 0; which <= (with_background ? kBackgroundFactor : kFactor); ++which) {
    for (int strip = 0; strip < strip_count(model); ++strip) tasks += matrix_of(model, which).parts_in(strip);
  }
  return tasks;
}

struct SmallBatchWorkspace {
  int strips, pitch;
  float* products;     // (batch, strips, the rows of all three matrices)
  float* differences;  // (batch, width), padded: from the winner, if that is needed

  SmallBatchWorkspace(Arena& arena, const MahalanobisModel& model, int64_t batch)
      : strips(strip_count(model)), pitch(model.classes + model.rank + model.background_rank) {
    products = arena.take<float>(batch * strips * pitch);
    differences = arena.take<float>(batch * padded<float>(model.width));
  }

  __device__ float* products_of(int sample, int strip) const {
    return products + int64_t{sample * strips + strip} * pitch;
  }
};

// The matrix goes straight from global memory into mma's A operand, since nothing of it is used twice. A lane reads
// four adjacent columns of both operands, which only reorders the terms of a sum.
__device__ inline void multiply_part(const MahalanobisModel& model, const Matrix& matrix, int part, int strip, Values x,
                                     int batch, const SmallBatchWorkspace& work) {
  constexpr int kSlices = kPartColumns / kSliceColumns, kInFlight = 4;
  const int pitch = padded<float>(model.width), first_column = strip * kPartColumns;
  const int slices = (pitch - first_column) / kSliceColumns, first_row = part * kPartRows + 16 * warp_index();
  const auto source = [&](int i) {
    const int64_t row = lesser(first_row + result_row(0, i), matrix.rows - 1);
    return reinterpret_cast<const uint4*>(matrix.data + row * pitch + first_column) + lane_index() % 4;
  };
  const uint4 *upper_row = source(0), *lower_row = source(2);
  uint4 upper[kInFlight] = {}, lower[kInFlight] = {};
  const auto load = [&](int slice) {
    if (slice >= kSlices || slice >= slices) return;
    upper[slice % kInFlight] = __ldg(upper_row + 4 * slice), lower[slice % kInFlight] = __ldg(lower_row + 4 * slice);
  };
#pragma unroll
  for (int slice = 0; slice < kInFlight; ++slice) load(slice);

  float* samples = reinterpret_cast<float*>(shared_memory());
  const int column = first_column + threadIdx.x;
  const double centre = column < model.width ? __ldg(model.centre + column) : 0;
  __syncthreads();  // the last part's samples are still being read
  for (int first = 0; first < batch; first += 8) {
    double values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = column < model.width ? x[int64_t{lesser(first + i, batch - 1)} * model.width + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      samples[(first + i) * kSamplePitch + threadIdx.x] = static_cast<float>(values[i] - centre);
  }
  __syncthreads();
  if (first_row >= matrix.rows) return;

  float sums[kMaxSmallBatch / 8][4] = {};
  const float* own_samples = samples + lane_index() / 4 * kSamplePitch + lane_index() % 4 * 4;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    if (slice >= slices) break;
    const uint4 a = upper[slice % kInFlight], b = lower[slice % kInFlight];
    load(slice + kInFlight);
    const Split first(uint4{a.x, b.x, a.y, b.y}), second(uint4{a.z, b.z, a.w, b.w});
#pragma unroll
    for (int n = 0; n < kMaxSmallBatch / 8; ++n) {
      if (8 * n >= batch) break;
      const Split right(*reinterpret_cast<const uint4*>(own_samples + 8 * n * kSamplePitch + slice * kSliceColumns));
      multiply_split(sums[n], first, second, right);
    }
  }
#pragma unroll
  for (int j = 0; j < kMaxSmallBatch / 2; ++j) {
    const int row = first_row + result_row(0, j % 4), sample = result_column(j / 4, j % 4);
    if (row < matrix.rows && sample < batch) work.products_of(sample, strip)[matrix.offset + row] = sums[j / 4][j % 4];
  }
}

// Calls visit(row, product) for this thread's rows of the matrix, adding up their parts with many loads in flight.
template <class Visit>
__device__ void for_each_product(const Matrix& matrix, const SmallBatchWorkspace& work, int sample, Visit visit) {
  constexpr int kRows = 4, kStrips = 8;
  for (int first = threadIdx.x; first < matrix.rows; first += kRows * kFusedThreads) {
    float sums[kRows] = {};
    for (int first_strip = 0; first_strip < work.strips; first_strip += kStrips) {
      float parts[kRows * kStrips];
#pragma unroll
      for (int j = 0; j < kRows * kStrips; ++j) {
        const int row = first + j % kRows * kFusedThreads, strip = first_strip + j / kRows;
        const bool exists =
            row < matrix.rows && strip < work.strips && !(matrix.triangular && strip < row / kPartColumns);
        parts[j] = exists ? work.products_of(sample, strip)[matrix.offset + row] : 0;
      }
#pragma unroll
      for (int j = 0; j < kRows * kStrips; ++j) sums[j % kRows] += parts[j];
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      if (first + j * kFusedThreads < matrix.rows) visit(first + j * kFusedThreads, sums[j]);
    }
  }
}

// The block's |factor * difference|^2, a row to a warp.
__device__ inline float whiten_directly(const MahalanobisModel& model, const float* difference) {
  const int pitch = padded<float>(model.width);
  float total = 0;
  for (int row = warp_index(); row < model.rank; row += kFusedThreads / 32) {
    const float4* entries = reinterpret_cast<const float4*>(model.factor + int64_t{row} * pitch);
    float sum = 0;
#pragma unroll 8
    for (int i = row / 4 + lane_index(); i < pitch / 4; i += 32) {
      const float4 a = __ldg(entries + i), b = reinterpret_cast<const float4*>(difference)[i];
      sum += (a.x * b.x + a.y * b.y) + (a.z * b.z + a.w * b.w);
    }
    sum = warp_reduce(sum, Sum{});
    total += sum * sum;
  }
  return block_reduce(lane_index() == 0 ? total : 0, Sum{});
}

// The block finds one sample's distance to class `winner`. `terms2` is this thread's share of the squares of all the
// terms in factor * (x - centre).
//
// Whitening errs by about 1e-6 of the root of those squares and of the result's. The error stays when the whitened mean
// is taken away, so a sample too close to its mean is whitened again, from x - mean.
__device__ inline float class_distance(const MahalanobisModel& model, Values x, int sample, int winner, float terms2,
                                       const SmallBatchWorkspace& work) {
  const float* whitened_mean = model.whitened_means + int64_t{winner} * model.rank;
  float distance = 0;
  for_each_product(matrix_of(model, kFactor), work, sample, [&](int row, float whitened) {
    const float gap = whitened - __ldg(whitened_mean + row);
    distance += gap * gap, terms2 += whitened * whitened;
  });
  distance = block_reduce(distance, Sum{}), terms2 = block_reduce(terms2, Sum{});
  const bool in_range = distance < kInfinity && terms2 < kInfinity;
  if (in_range && 1e-4f * terms2 <= distance) return distance;

  float* difference = work.differences + int64_t{sample} * padded<float>(model.width);
  subtract(x, model.means + int64_t{winner} * model.width, model.width, difference);
  float direct_terms2 = 0;
  for (int i = threadIdx.x; i < model.width; i += kFusedThreads) {
    const float size = difference[i] * __ldg(model.column_norms + i);
    direct_terms2 += size * size;
  }
  // Under an ill-conditioned covariance, the direct way may be little better, so a larger error is let pass.
  direct_terms2 = block_reduce(direct_terms2, Sum{}) + distance;
  const bool good_enough = in_range && terms2 / 16 <= direct_terms2 && 1e-6f * terms2 <= distance;
  return good_enough ? distance : whiten_directly(model, difference);
}

// Inlined, it would make the kernel spill registers. What its loops read is copied, or each load would wait for one.
static __device__ __noinline__ void finish_sample(const MahalanobisModel& model, Values x, int sample,
                                                  const Outputs& out, SmallBatchWorkspace work) {
  const int width = model.width;
  double norm2 = 0;
  float terms2 = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < width; i += kFusedThreads) {
    const float centred = static_cast<float>(x[i] - __ldg(model.centre + i)),
                size = centred * __ldg(model.column_norms + i);
    norm2 += double{centred} * centred, terms2 += size * size;
  }
  float* dots = work.products_of(sample, 0);
  for_each_product(matrix_of(model, kClassWeights), work, sample, [&](int c, float dot) { dots[c] = dot; });
  norm2 = block_reduce(norm2, Sum{});

  int winner = 0;
  float distance = kNan, background = kNan;
  if (norm2 < kInfinity) {
    winner = nearest_class(model, x, dots, static_cast<float>(sqrt(norm2)), kPartColumns / kSliceColumns + work.strips);
    distance = class_distance(model, x, sample, winner, terms2, work);
    if (out.background) {
      background = 0;
      for_each_product(matrix_of(model, kBackgroundFactor), work, sample, [&](int, float y) { background += y * y; });
      background = block_reduce(background, Sum{});
    }
  }
  if (threadIdx.x == 0) out.classes[sample] = winner;
  store_distances(model, x, winner, distance, background, out, sample);
}

__global__ void __launch_bounds__(kFusedThreads, 2)
    small_batch_kernel(const __grid_constant__ MahalanobisModel model, Values x, int batch,
                       const __grid_constant__ Outputs out, SmallBatchWorkspace work) {
  if (is_turing()) return;  // never launched there
  int part = blockIdx.x;
  for (int which = 0; which <= (out.background ? kBackgroundFactor : kFactor); ++which) {
    const Matrix matrix = matrix_of(model, which);
    for (int strip = 0; strip < work.strips; part -= matrix.parts_in(strip), ++strip) {
      for (; part < matrix.parts_in(strip); part += gridDim.x)
        multiply_part(model, matrix, part, strip, x, batch, work);
    }
  }
  sync_grid();
  for (int sample = blockIdx.x; sample < batch; sample += gridDim.x) {
    finish_sample(model, x + int64_t{sample} * model.width, sample, out, work);
  }
}

}  // namespace trajkern::cuda
