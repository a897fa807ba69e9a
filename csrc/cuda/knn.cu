// Exact kNN: filter growing segments of the bank under a falling threshold, then re-rank what is left.
#include <numeric>

#include "cuda/knn_encode.cuh"
#include "cuda/knn_filter.cuh"
#include "cuda/knn_scan.cuh"
#include "cuda/knn_select.cuh"
#include "cuda/workspace.cuh"

namespace trajkern::cuda {
namespace {

// About a block for each multiprocessor of a large GPU. More queries are better served by kernels with more blocks.
constexpr int kMostResolvedQueries = 128;

Queries lay_out(Arena& arena, int width, int count, int capacity) {
  const int64_t slots = int64_t{count} * capacity;
  return {count,
          arena.take<int8_t>(int64_t{count} * padded<int8_t>(width)),
          arena.take<CodeStats<float>>(count),
          arena.take<Progress>(count),
          {arena.take<float>(slots), arena.take<float>(slots), arena.take<unsigned>(slots),
           static_cast<unsigned>(capacity)},
          arena.take<unsigned>(1),
          arena.take<int>(count)};
}

Launch block_per_row(const KnnBank& bank, int64_t rows, Stream stream) {
  return {dim3(rows), kEncodeThreads, encode_shared_bytes(bank.width), stream};
}

void filter(const KnnBank& bank, const Queries& queries, const Segment& segment, int64_t tiles, int tile, bool turing,
            Stream stream) {
  if (tile == kChooseTile && queries.count <= 4) {
    return launch(queries.count == 1 ? filter_dp4a_kernel<1> : filter_dp4a_kernel<4>,
                  {dim3(tiles), kTileRows, 0, stream}, bank, queries, segment);
  }
  if (tile == kChooseTile) tile = queries.count <= FilterTile0::kRows ? 0 : 1;
  FilterTiles::with(tile, [&](auto shape) {
    using Shape = decltype(shape);
    const dim3 grid(tiles * ceil_div(queries.count, Shape::kRows));
    launch(filter_mma_kernel<Shape>, {grid, Shape::kThreads, Shape::ring_bytes(turing), stream}, bank, queries,
           segment);
  });
}

}  // namespace

Knn::Knn(int device, const KnnBank& bank, Stream stream) : device_(device), bank_(bank) {
  DeviceGuard guard(device);
  multiprocessors_ = multiprocessor_count(device);
  turing_ = is_turing_code(scan_kernel);
  for (int tile = 0; tile < kFilterTileCount; ++tile) {
    FilterTiles::with(tile, [&](auto shape) {
      using Shape = decltype(shape);
      reserve(filter_mma_kernel<Shape>, Shape::kThreads, Shape::ring_bytes(turing_));
    });
  }
  launch(encode_kernel, block_per_row(bank, bank.count, stream), bank.rows, bank.centre, bank.width, bank.codes,
         bank.stats, nullptr, nullptr, kInfinity);
}

int64_t Knn::workspace_bytes(int queries, int capacity) const {
  Arena arena(nullptr);
  lay_out(arena, bank_.width, queries, capacity);
  return arena.used();
}

void Knn::run(const KnnSearch& search, void* workspace, Stream stream) const {
  if (search.growth < 2) throw std::invalid_argument("segments must grow at least twofold");
  if (int64_t{search.count} * bank_.width > INT32_MAX) throw std::invalid_argument("too many queries for one search");
  DeviceGuard guard(device_);
  Arena arena(workspace);
  const Queries queries = lay_out(arena, bank_.width, search.count, search.capacity);
  launch(encode_kernel, block_per_row(bank_, search.count, stream), search.queries, bank_.centre, bank_.width,
         queries.codes, queries.stats, queries.progress, queries.overflow_count, search.at_most);

  const Launch block_per_query{dim3(search.count), kSelectThreads, sizeof(SelectStorage), stream};
  const int span = lesser(2 * search.count, 32);
  const auto rerank = [&](bool leaders_only) {
    const int blocks = lesser(ceil_div(16 * multiprocessors_, search.count), ceil_div(search.capacity, 32));
    launch(rerank_kernel, {dim3(blocks, search.count), kRerankThreads, 0, stream}, bank_, search.queries, queries,
           leaders_only, span);
  };
  // Most of an early segment's leaders are overtaken later, so re-ranking them pays only on a long list.
  const unsigned short_list = greater<int64_t>(2 * int64_t{search.k}, search.first_segment / search.growth);

  const int64_t tiles = ceil_div(bank_.count, kTileRows);
  Segment segment{0, tiles, tiles * 5 / 8};
  while (std::gcd(segment.stride, tiles) != 1) ++segment.stride;
  // One tile more than k needs, since the bank's last, short tile may be among them.
  int64_t end = greater(ceil_div(search.first_segment, kTileRows), ceil_div(search.k, kTileRows) + 1);
  if (end >= tiles && search.capacity >= bank_.count && search.count <= kMostResolvedQueries) {
    filter(bank_, queries, segment, tiles, search.tile, turing_, stream);
    const int parts = lesser<int>(multiprocessors_, ceil_div(4 * multiprocessors_, search.count));
    return launch(resolve_kernel, {dim3(multiprocessors_), kResolveThreads, sizeof(SelectStorage), stream, true}, bank_,
                  search, queries, parts, span);
  }
  for (; segment.first < tiles; segment.first = end, end *= search.growth) {
    if (3 * end > 2 * tiles && segment.first > 0) end = tiles;  // a short last segment is not worth its launches
    filter(bank_, queries, segment, lesser(end, tiles) - segment.first, search.tile, turing_, stream);
    launch(tighten_kernel, block_per_query, queries, search.k, end < tiles ? short_list : search.k);
    rerank(true);
    launch(prune_kernel, block_per_query, queries);
  }
  rerank(false);
  if (search.capacity < bank_.count) {
    launch(scan_kernel, {dim3(multiprocessors_), kScanThreads, sizeof(SelectStorage), stream, true}, bank_, search,
           queries);
  }
  launch(finish_kernel, block_per_query, search, queries);
}

}  // namespace trajkern::cuda
