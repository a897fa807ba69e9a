// Linear surprise in one launch: the residuals, every transition's scaled errors, and their totals, with a grid barrier
// between the stages.
#include "cuda/fused.cuh"

namespace trajkern::cuda {
namespace {

// Bounds each part of the workspace; larger batches take several launches.
constexpr int64_t kMaxValues = 1 << 24;

int64_t sums_per_sample(const LinearSurpriseModel& model) {
  return (model.layers - 1) * ceil_div(model.widest, kLeastTileColumns);
}

struct Workspace {
  float* residuals;  // a (batch, width) matrix for each block, padded
  float* row_sums;   // ordered by transition, then by sample

  Workspace(Arena& arena, const LinearSurpriseModel& model, int64_t batch) {
    residuals = arena.take<float>(batch * model.padded_width);
    row_sums = arena.take<float>(batch * sums_per_sample(model));
  }
};

// A warp takes one state at a time.
__device__ void subtract_routes(const LinearSurpriseModel& model, Values paths, const int64_t* classes, int batch,
                                float* residuals) {
  const int warps = gridDim.x * (kFusedThreads / 32);
  for (int task = warp_index() * gridDim.x + blockIdx.x; task < model.layers * batch; task += warps) {
    const PathBlock block = model.blocks[task / batch];
    const int sample = task % batch, width = block.width, pitch = padded<float>(width);
    const int64_t label = classes[sample];
    const bool known = label >= 0 && label < model.classes;
    const Values state = paths + (sample * model.width + block.first_column);
    const Values route = model.routes + ((known ? label : 0) * model.width + block.first_column);
    float* row = residuals + block.first_padded_column * batch + int64_t{sample} * pitch;
#pragma unroll 4
    for (int i = lane_index(); i < pitch; i += 32) row[i] = !known ? kNan : i < width ? difference(state, route, i) : 0;
  }
}

template <class Shape>
__global__ void TRAJKERN_FUSED_BOUNDS linear_surprise_kernel(LinearSurpriseModel model, Values paths,
                                                             const int64_t* classes, int batch, float* terms,
                                                             Workspace work) {
  subtract_routes(model, paths, classes, batch, work.residuals);
  sync_grid();

  // Every transition has as many tiles as the widest. Those past its last column only write sums of zero.
  const int transitions = model.layers - 1, row_tiles = (batch + Shape::kRows - 1) / Shape::kRows;
  const int parts = (model.widest + Shape::kColumns - 1) / Shape::kColumns;
  for (int tile = blockIdx.x; tile < parts * transitions * row_tiles; tile += gridDim.x) {
    const int layer = tile / row_tiles % transitions, part = tile / row_tiles / transitions;
    const int first_row = tile % row_tiles * Shape::kRows, first_column = part * Shape::kColumns;
    const PathBlock *from = model.blocks + layer, *to = from + 1;
    const Product product{work.residuals + from->first_padded_column * batch, batch, model.weights + to->first_weight,
                          static_cast<int>(to->width), padded<float>(from->width)};
    if (first_column < product.columns) compute_tile<Shape>(product, first_row, first_column);

    const float* targets = work.residuals + to->first_padded_column * batch;
    const float* scale = model.scale + (to->first_column - model.blocks->width);
    const int64_t pitch = padded<float>(product.columns);
    for_each_in_tile<Shape>(product, first_row, first_column, work.row_sums + layer * batch * parts, parts,
                            [&](int row, int column, float value) {
                              const float scaled = (targets[row * pitch + column] - value) * __ldg(scale + column);
                              return scaled * scaled;
                            });
  }
  sync_grid();

  add_row_sums<Shape>(transitions * batch, model.widest, work.row_sums,
                      [&](int row, float total) { terms[row % batch * transitions + row / batch] = total; });
}

}  // namespace

LinearSurprise::LinearSurprise(int device, const LinearSurpriseModel& model)
    : device_(device),
      model_(model),
      max_batch_(greater<int64_t>(1, kMaxValues / greater(model.padded_width, sums_per_sample(model)))),
      residency_(measure_residency(device, [](auto shape) { return linear_surprise_kernel<decltype(shape)>; })) {}

int64_t LinearSurprise::workspace_bytes(int64_t batch) const {
  Arena arena(nullptr);
  Workspace(arena, model_, lesser(batch, max_batch_));
  return arena.used();
}

void LinearSurprise::run(Values paths, const int64_t* classes, int64_t batch, float* terms, void* workspace, int tile,
                         Stream stream) const {
  DeviceGuard guard(device_);
  const int transitions = model_.layers - 1;
  for (int64_t first = 0; first < batch; first += max_batch_) {
    const int count = lesser(batch - first, max_batch_);
    Arena arena(workspace);
    const Workspace work(arena, model_, count);
    const int columns = lesser(model_.width, int64_t{transitions} * model_.widest);
    const int chosen = tile == kChooseTile ? choose_tile(residency_, count, columns) : tile;
    FusedTiles::with(chosen, [&](auto shape) {
      using Shape = decltype(shape);
      const int tiles = transitions * tile_count<Shape>(count, model_.widest);
      launch(linear_surprise_kernel<Shape>, fused_launch<Shape>(residency_, chosen, tiles, stream), model_,
             paths + first * model_.width, classes + first, count, terms + first * transitions, work);
    });
  }
}

}  // namespace trajkern::cuda
