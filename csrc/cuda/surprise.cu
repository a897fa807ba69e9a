// Surprise in one launch: residuals, both layers and the scaled error, with a grid barrier between the stages.
// For large batches the stages are also kernels of their own, with the two products left to the caller.
#include "cuda/fused.cuh"

namespace trajkern::cuda {
namespace {

// Bounds the workspace; larger batches take several launches.
constexpr int64_t kMaxRows = 1 << 15;

// Rows are ordered by layer, then by sample, so the predictor's targets are its inputs one batch further on.
struct Workspace {
  float* residuals;  // (layers * batch, width), padded
  float* hidden;     // ((layers - 1) * batch, hidden), padded
  float* row_sums;

  Workspace(Arena& arena, const SurpriseModel& model, int64_t batch) {
    const int64_t rows = (model.layers - 1) * batch;
    residuals = arena.take<float>((rows + batch) * padded<float>(model.width));
    hidden = arena.take<float>(rows * padded<float>(model.hidden));
    row_sums = arena.take<float>(rows * ceil_div(model.width, kLeastTileColumns));
  }
};

__device__ void subtract_routes(const SurpriseModel& model, Values states, const int64_t* classes, int batch,
                                float* residuals) {
  constexpr int kSpan = 4 * 32;  // what a warp takes at a time: four loads in flight for each lane
  const int pitch = padded<float>(model.width), spans = (pitch + kSpan - 1) / kSpan;
  const int warps = gridDim.x * (kFusedThreads / 32);
  for (int task = warp_index() * gridDim.x + blockIdx.x; task < model.layers * batch * spans; task += warps) {
    const int row = task / spans, sample = row % batch, layer = row / batch;
    const int first = task % spans * kSpan + lane_index();
    const int64_t label = classes[sample];
    const bool known = label >= 0 && label < model.classes;
    const Values state = states + (int64_t{sample} * model.layers + layer) * model.width;
    const Values route = model.routes + ((known ? label : 0) * model.layers + layer) * model.width;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = first + 32 * i < model.width ? difference(state, route, first + 32 * i) : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + 32 * i < pitch) residuals[int64_t{row} * pitch + first + 32 * i] = known ? values[i] : kNan;
    }
  }
}

__device__ float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }

__device__ float squared_error(const SurpriseModel& model, int layer, int column, float target, float product) {
  const float scaled =
      (target - (product + __ldg(model.b2 + column))) * __ldg(model.scale + layer * model.width + column);
  return scaled * scaled;
}

template <class Shape>
__global__ void TRAJKERN_FUSED_BOUNDS surprise_kernel(SurpriseModel model, Values states, const int64_t* classes,
                                                      int batch, float* terms, Workspace work) {
  const int transitions = model.layers - 1, rows = transitions * batch;
  const int pitch = padded<float>(model.width), hidden_pitch = padded<float>(model.hidden);

  subtract_routes(model, states, classes, batch, work.residuals);
  const int padding = hidden_pitch - model.hidden;
  for (int i = blockIdx.x * kFusedThreads + threadIdx.x; i < rows * padding; i += gridDim.x * kFusedThreads) {
    work.hidden[int64_t{i / padding} * hidden_pitch + model.hidden + i % padding] = 0;
  }
  sync_grid();

  const Product first{work.residuals, rows, model.w1, model.hidden, pitch};
  for_each_element<Shape>(first, nullptr, [&](int row, int unit, float value) {
    value += __ldg(model.bias1 + row / batch * model.hidden + unit);
    work.hidden[int64_t{row} * hidden_pitch + unit] = gelu(value);
    return 0.f;
  });
  sync_grid();

  const Product second{work.hidden, rows, model.w2, model.width, hidden_pitch};
  for_each_element<Shape>(second, work.row_sums, [&](int row, int column, float value) {
    return squared_error(model, row / batch, column, work.residuals[int64_t{row + batch} * pitch + column], value);
  });
  sync_grid();

  add_row_sums<Shape>(second.rows, second.columns, work.row_sums,
                      [&](int row, float total) { terms[row % batch * transitions + row / batch] = total; });
}

__global__ void __launch_bounds__(kFusedThreads)
    subtract_kernel(SurpriseModel model, Values states, const int64_t* classes, int batch, float* residuals) {
  subtract_routes(model, states, classes, batch, residuals);
}

// This and the next give each row a warp.
__global__ void __launch_bounds__(kFusedThreads) activate_kernel(SurpriseModel model, int batch, float* hidden) {
  const int row = blockIdx.x * (kFusedThreads / 32) + warp_index();
  if (row >= (model.layers - 1) * batch) return;
  float* units = hidden + int64_t{row} * model.hidden;
  const float* bias = model.bias1 + row / batch * model.hidden;
#pragma unroll 4
  for (int i = lane_index(); i < model.hidden; i += 32) units[i] = gelu(units[i] + __ldg(bias + i));
}

__global__ void __launch_bounds__(kFusedThreads)
    add_errors_kernel(SurpriseModel model, int batch, const float* residuals, const float* products, float* terms) {
  const int row = blockIdx.x * (kFusedThreads / 32) + warp_index(), transitions = model.layers - 1;
  if (row >= transitions * batch) return;
  const float* targets = residuals + int64_t{row + batch} * padded<float>(model.width);
  float sum = 0;
#pragma unroll 4
  for (int i = lane_index(); i < model.width; i += 32) {
    sum += squared_error(model, row / batch, i, targets[i], products[int64_t{row} * model.width + i]);
  }
  sum = warp_reduce(sum, Sum{});
  if (lane_index() == 0) terms[row % batch * transitions + row / batch] = sum;
}

Launch warp_per_row(const SurpriseModel& model, int batch, Stream stream) {
  return {dim3(ceil_div((model.layers - 1) * batch, kFusedThreads / 32)), kFusedThreads, 0, stream};
}

}  // namespace

Surprise::Surprise(int device, const SurpriseModel& model)
    : device_(device),
      model_(model),
      residency_(measure_residency(device, [](auto shape) { return surprise_kernel<decltype(shape)>; })) {}

int64_t Surprise::max_batch() const { return greater<int64_t>(1, kMaxRows / model_.layers); }

int64_t Surprise::workspace_bytes(int64_t batch) const {
  Arena arena(nullptr);
  Workspace(arena, model_, lesser(batch, max_batch()));
  return arena.used();
}

void Surprise::run(Values states, const int64_t* classes, int64_t batch, float* terms, void* workspace, int tile,
                   Stream stream) const {
  DeviceGuard guard(device_);
  for (int64_t first = 0; first < batch; first += max_batch()) {
    const int count = lesser(batch - first, max_batch()), rows = count * (model_.layers - 1);
    Arena arena(workspace);
    const Workspace work(arena, model_, count);
    const int chosen = tile == kChooseTile ? choose_tile(residency_, rows, lesser(model_.hidden, model_.width)) : tile;
    FusedTiles::with(chosen, [&](auto shape) {
      using Shape = decltype(shape);
      const int tiles = tile_count<Shape>(rows, greater(model_.hidden, model_.width));
      launch(surprise_kernel<Shape>, fused_launch<Shape>(residency_, chosen, tiles, stream), model_,
             states + first * model_.layers * model_.width, classes + first, count, terms + first * (model_.layers - 1),
             work);
    });
  }
}

void Surprise::subtract(Values states, const int64_t* classes, int batch, float* residuals, Stream stream) const {
  DeviceGuard guard(device_);
  launch(subtract_kernel, warp_per_row(model_, batch, stream), model_, states, classes, batch, residuals);
}

void Surprise::activate(int batch, float* hidden, Stream stream) const {
  DeviceGuard guard(device_);
  launch(activate_kernel, warp_per_row(model_, batch, stream), model_, batch, hidden);
}

void Surprise::add_errors(int batch, const float* residuals, const float* products, float* terms, Stream stream) const {
  DeviceGuard guard(device_);
  launch(add_errors_kernel, warp_per_row(model_, batch, stream), model_, batch, residuals, products, terms);
}

}  // namespace trajkern::cuda
