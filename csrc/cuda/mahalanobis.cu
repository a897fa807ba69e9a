// Mahalanobis in one launch: linear class scores pick the winner, and only x - mean is whitened.
#include "common/class_bound.h"
#include "cuda/fused.cuh"

namespace trajkern::cuda {
namespace {

// Bounds the workspace; larger batches take several launches.
constexpr int64_t kMaxBatch = 4096;

struct Workspace {
  float* differences;  // (batch, width), padded: from the centre, later from the winner
  float* norms;        // (batch): of x - centre; NaN if x is not finite
  float* dots;         // (batch, classes)
  float* row_sums;
  float* background_sums;

  Workspace(Arena& arena, const MahalanobisModel& model, int64_t batch) {
    differences = arena.take<float>(batch * padded<float>(model.width));
    norms = arena.take<float>(batch);
    dots = arena.take<float>(batch * model.classes);
    row_sums = arena.take<float>(batch * ceil_div(model.rank, kLeastTileColumns));
    background_sums = arena.take<float>(batch * ceil_div(model.background_rank, kLeastTileColumns));
  }
};

struct Outputs {
  float* distances;
  int64_t* classes;
  float* background;
};

// The block writes one padded row of x - mean. Returns this thread's share of its squared norm.
__device__ double subtract(Values x, Values mean, int width, float* row) {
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
// Inlined, it would make the largest tile spill registers.
__device__ __noinline__ int nearest_class(const MahalanobisModel& model, Values x, const float* dots, float norm) {
  const auto interval = [&](int c) {
    return class_interval(dots[c], __ldg(model.offsets + c), __ldg(model.weight_norms + c), norm, model.width);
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

  double best = kInfinity;
  int winner = 0;
  for (int first = 32 * warp_index(); first < model.classes; first += kFusedThreads) {
    for (unsigned left = __ballot_sync(kAllLanes, contends(first + lane_index())); left; left &= left - 1) {
      const int c = first + __ffs(left) - 1;
      const double* weights = model.exact_weights + int64_t{c} * model.width;
      double score = 0;
#pragma unroll 8
      for (int i = lane_index(); i < model.width; i += 32) score += weights[i] * (x[i] - model.centre[i]);
      score = warp_reduce(score, Sum{}) + model.exact_offsets[c];
      if (score < best) best = score, winner = c;
    }
  }
  return block_reduce(best == block_reduce(best, Min{}) ? winner : model.classes - 1, Min{});
}

template <class Shape>
__global__ void __launch_bounds__(kFusedThreads, 2)
    mahalanobis_kernel(const __grid_constant__ MahalanobisModel model, Values x, int batch, Outputs out,
                       Workspace work) {
  const int pitch = padded<float>(model.width);
  const auto square = [](int, int, float value) { return value * value; };

  for (int64_t row = blockIdx.x; row < batch; row += gridDim.x) {
    double norm2 = subtract(x + row * model.width, {model.centre, true}, model.width, work.differences + row * pitch);
    norm2 = block_reduce(norm2, Sum{});
    if (threadIdx.x == 0) work.norms[row] = norm2 < kInfinity ? static_cast<float>(sqrt(norm2)) : kNan;
  }
  sync_grid();

  const Product scores{work.differences, batch, model.weights, model.classes, pitch};
  for_each_element<Shape>(scores, nullptr, [&](int row, int c, float dot) {
    work.dots[int64_t{row} * model.classes + c] = dot;
    return 0.f;
  });
  const Product background{work.differences, batch, model.background_factor, model.background_rank, pitch, true};
  if (out.background) for_each_element<Shape>(background, work.background_sums, square);
  sync_grid();

  for (int64_t row = blockIdx.x; row < batch; row += gridDim.x) {
    const Values sample = x + row * model.width;
    const float norm = work.norms[row];
    const int winner = norm == norm ? nearest_class(model, sample, work.dots + row * model.classes, norm) : 0;
    subtract(sample, model.means + int64_t{winner} * model.width, model.width, work.differences + row * pitch);
    if (threadIdx.x == 0) out.classes[row] = winner;
  }
  sync_grid();

  // A sample that is not finite needs no care here: splitting an infinity for the tensor cores gives NaN.
  const Product whitening{work.differences, batch, model.factor, model.rank, pitch, true};
  for_each_element<Shape>(whitening, work.row_sums, square);
  sync_grid();

  add_row_sums<Shape>(whitening, work.row_sums, [&](int row, float total) { out.distances[row] = total; });
  if (out.background) {
    add_row_sums<Shape>(background, work.background_sums, [&](int row, float total) { out.background[row] = total; });
  }
}

}  // namespace

Mahalanobis::Mahalanobis(int device, const MahalanobisModel& model)
    : device_(device),
      model_(model),
      residency_(measure_residency(device, [](auto shape) { return mahalanobis_kernel<decltype(shape)>; })) {}

int64_t Mahalanobis::workspace_bytes(int64_t batch) const {
  Arena arena(nullptr);
  Workspace(arena, model_, lesser(batch, kMaxBatch));
  return arena.used();
}

void Mahalanobis::run(Values x, int64_t batch, float* distances, int64_t* classes, float* background, void* workspace,
                      int tile, Stream stream) const {
  DeviceGuard guard(device_);
  for (int64_t first = 0; first < batch; first += kMaxBatch) {
    const int count = lesser(batch - first, kMaxBatch);
    Arena arena(workspace);
    const Workspace work(arena, model_, count);
    const Outputs out{distances + first, classes + first, background ? background + first : nullptr};
    const int chosen =
        tile == kChooseTile ? choose_tile(residency_, count, greater(model_.classes, model_.rank / 2)) : tile;
    with_fused_tile(chosen, [&](auto shape) {
      using Shape = decltype(shape);
      const int tasks = greater(count, tile_count<Shape>(count, greater(model_.classes, model_.rank)));
      launch(mahalanobis_kernel<Shape>,
             {dim3(lesser(tasks, residency_.blocks[chosen])), kFusedThreads, Shape::kSharedBytes, stream, true}, model_,
             x + first * model_.width, count, out, work);
    });
  }
}

}  // namespace trajkern::cuda
