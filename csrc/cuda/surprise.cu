// Surprise in one launch: residuals, both layers and the scaled error, with a grid barrier between the stages.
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

template <class Shape>
__global__ void __launch_bounds__(kFusedThreads, 2)
    surprise_kernel(SurpriseModel model, Values states, const int64_t* classes, int batch, float* terms,
                    Workspace work) {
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
    work.hidden[int64_t{row} * hidden_pitch + unit] = 0.5f * value * (1 + erff(value * 0.70710678f));
    return 0.f;
  });
  sync_grid();

  const Product second{work.hidden, rows, model.w2, model.width, hidden_pitch};
  for_each_element<Shape>(second, work.row_sums, [&](int row, int column, float value) {
    const float error = work.residuals[int64_t{row + batch} * pitch + column] - (value + __ldg(model.b2 + column));
    const float scaled = error * __ldg(model.scale + row / batch * model.width + column);
    return scaled * scaled;
  });
  sync_grid();

  add_row_sums<Shape>(second, work.row_sums,
                      [&](int row, float total) { terms[row % batch * transitions + row / batch] = total; });
}

int64_t max_batch(const SurpriseModel& model) { return greater<int64_t>(1, kMaxRows / model.layers); }

}  // namespace

Surprise::Surprise(int device, const SurpriseModel& model)
    : device_(device),
      model_(model),
      residency_(measure_residency(device, [](auto shape) { return surprise_kernel<decltype(shape)>; })) {}

int64_t Surprise::workspace_bytes(int64_t batch) const {
  Arena arena(nullptr);
  Workspace(arena, model_, lesser(batch, max_batch(model_)));
  return arena.used();
}

void Surprise::run(Values states, const int64_t* classes, int64_t batch, float* terms, void* workspace, int tile,
                   Stream stream) const {
  DeviceGuard guard(device_);
  for (int64_t first = 0; first < batch; first += max_batch(model_)) {
    const int count = lesser(batch - first, max_batch(model_)), rows = count * (model_.layers - 1);
    Arena arena(workspace);
    const Workspace work(arena, model_, count);
    const int chosen = tile == kChooseTile ? choose_tile(residency_, rows, lesser(model_.hidden, model_.width)) : tile;
    with_fused_tile(chosen, [&](auto shape) {
      using Shape = decltype(shape);
      const int tiles = tile_count<Shape>(rows, greater(model_.hidden, model_.width));
      launch(surprise_kernel<Shape>,
             {dim3(lesser(tiles, residency_.blocks[chosen])), kFusedThreads, Shape::kSharedBytes, stream, true}, model_,
             states + first * model_.layers * model_.width, classes + first, count, terms + first * (model_.layers - 1),
             work);
    });
  }
}

}  // namespace trajkern::cuda
