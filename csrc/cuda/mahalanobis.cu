// Mahalanobis in one launch: linear class scores pick the winner, and only x - mean is whitened.
#include "cuda/mahalanobis_small.cuh"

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

template <class Shape>
__global__ void TRAJKERN_FUSED_BOUNDS mahalanobis_kernel(const __grid_constant__ MahalanobisModel model, Values x,
                                                         int batch, Outputs out, Workspace work) {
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
    const int additions = pitch / 16 + Shape::kWarpsK;
    const int winner =
        norm == norm ? nearest_class(model, sample, work.dots + row * model.classes, norm, additions) : 0;
    subtract(sample, model.means + int64_t{winner} * model.width, model.width, work.differences + row * pitch);
    if (threadIdx.x == 0) out.classes[row] = winner;
  }
  sync_grid();

  const Product whitening{work.differences, batch, model.factor, model.rank, pitch, true};
  for_each_element<Shape>(whitening, work.row_sums, square);
  sync_grid();

  const auto store_in = [&](float* totals) {
    return
        [totals, norms = work.norms](int row, float total) { totals[row] = norms[row] == norms[row] ? total : kNan; };
  };
  add_row_sums<Shape>(whitening.rows, whitening.columns, work.row_sums, store_in(out.distances));
  if (out.background)
    add_row_sums<Shape>(background.rows, background.columns, work.background_sums, store_in(out.background));

  if (!model.exact_factor.entries && !(out.background && model.exact_background.entries)) return;
  sync_grid();
  for (int64_t row = blockIdx.x; row < batch; row += gridDim.x) {
    const float distance = out.distances[row], to_background = out.background ? out.background[row] : 0;
    store_distances(model, x + row * model.width, out.classes[row], distance, to_background, out, row);
  }
}

}  // namespace

Mahalanobis::Mahalanobis(int device, const MahalanobisModel& model)
    : device_(device),
      model_(model),
      residency_(measure_residency(device, [](auto shape) { return mahalanobis_kernel<decltype(shape)>; })) {
  DeviceGuard guard(device);
  small_batch_blocks_ = residency_.multiprocessors * reserve(small_batch_kernel, kFusedThreads, kSmallBatchSharedBytes);
}

int64_t Mahalanobis::workspace_bytes(int64_t batch) const {
  Arena general(nullptr), small(nullptr);
  Workspace(general, model_, lesser(batch, kMaxBatch));
  if (batch <= max_small_batch()) SmallBatchWorkspace(small, model_, batch);
  return greater(general.used(), small.used());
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
    FusedTiles::with(chosen, [&](auto shape) {
      using Shape = decltype(shape);
      const int tasks = greater(count, tile_count<Shape>(count, greater(model_.classes, model_.rank)));
      launch(mahalanobis_kernel<Shape>, fused_launch<Shape>(residency_, chosen, tasks, stream), model_,
             x + first * model_.width, count, out, work);
    });
  }
}

int Mahalanobis::max_small_batch() const { return residency_.turing ? 0 : kMaxSmallBatch; }

void Mahalanobis::run_small(Values x, int batch, float* distances, int64_t* classes, float* background, void* workspace,
                            Stream stream) const {
  if (batch > max_small_batch()) throw std::invalid_argument("the batch is too large for the small-batch kernel");
  if (batch == 0) return;
  DeviceGuard guard(device_);
  Arena arena(workspace);
  const SmallBatchWorkspace work(arena, model_, batch);
  const int tasks = greater(batch, small_batch_tasks(model_, background != nullptr));
  launch(small_batch_kernel,
         {dim3(lesser(tasks, small_batch_blocks_)), kFusedThreads, kSmallBatchSharedBytes, stream, true}, model_, x,
         batch, Outputs{distances, classes, background}, work);
}

}  // namespace trajkern::cuda
