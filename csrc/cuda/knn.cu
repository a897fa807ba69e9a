// Exact kNN: filter growing segments of the bank under a falling threshold, then re-rank what is left.
#include <numeric>

#include "cuda/knn_encode.cuh"
#include "cuda/knn_filter.cuh"
#include "cuda/workspace.cuh"

namespace trajkern::cuda {
namespace {

constexpr int kSegmentGrowth = 8;
constexpr int kRerankThreads = 256;

// A warp's squared distance, by direct differences.
__device__ float exact_distance(Values query, Values row, int width) {
  const auto addresses = reinterpret_cast<uintptr_t>(query.data) | reinterpret_cast<uintptr_t>(row.data);
  float sum = 0;
  if (query.wide || row.wide || width % 4 || addresses % 16) {
#pragma unroll 4
    for (int i = lane_index(); i < width; i += 32) {
      const float gap = difference(query, row, i);
      sum += gap * gap;
    }
  } else {
#pragma unroll 8
    for (int i = lane_index(); i < width / 4; i += 32) {
      const float4 a = __ldg(static_cast<const float4*>(query.data) + i);
      const float4 b = __ldcs(static_cast<const float4*>(row.data) + i);
      const float x = a.x - b.x, y = a.y - b.y, z = a.z - b.z, w = a.w - b.w;
      sum += (x * x + y * y) + (z * z + w * w);
    }
  }
  return warp_reduce(sum, Sum{});
}

// One block a query: lowers the threshold to the k-th upper bound, and drops the candidates that it rules out.
__global__ void __launch_bounds__(kSelectThreads, 2) tighten_kernel(Queries queries, int k) {
  Progress& progress = queries.progress[blockIdx.x];
  const Candidates list = queries.candidates.of(blockIdx.x);
  unsigned count = progress.count;
  float threshold = kClosed;
  if (progress.finite && count <= list.capacity) {
    threshold = kth_upper(list, count, k);
    count = keep_if(list, count, [&](float lower, unsigned) { return lower <= threshold; });
  }
  if (threadIdx.x == 0) progress.threshold = threshold;
  if (threadIdx.x == 0 && threshold != kClosed) progress.count = count;
}

// Replaces bounds by distances. A warp looks at `span` candidates at a time. The leaders are those that set the
// threshold: their distances lie about one error bound below it, which rules out most of the others unseen.
__global__ void __launch_bounds__(kRerankThreads)
    rerank_kernel(KnnBank bank, Values originals, Queries queries, bool leaders_only, int span) {
  const Progress progress = queries.progress[blockIdx.y];
  if (progress.threshold == kClosed) return;
  const Candidates list = queries.candidates.of(blockIdx.y);
  const Values query = originals + int64_t{blockIdx.y} * bank.width;
  const unsigned warps = gridDim.x * (kRerankThreads / 32);
  for (unsigned first = (warp_index() * gridDim.x + blockIdx.x) * span; first < progress.count; first += warps * span) {
    const unsigned i = first + lane_index();
    const bool wanted = lane_index() < span && i < progress.count && list.lower[i] != list.upper[i] &&
                        (!leaders_only || list.upper[i] <= progress.threshold);
    const unsigned own_row = wanted ? list.row[i] : 0;
    for (unsigned left = __ballot_sync(kAllLanes, wanted); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const int64_t row = __shfl_sync(kAllLanes, own_row, owner);
      const float distance = exact_distance(query, bank.rows + row * bank.width, bank.width);
      if (lane_index() == owner) list.lower[i] = list.upper[i] = distance;
    }
  }
}

// Leaves the k nearest of `count` re-ranked candidates at the front of the list.
__device__ void keep_nearest(const Candidates& list, unsigned count, unsigned k) {
  const float kth = kth_upper(list, count, k);
  count = keep_if(list, count, [&](float distance, unsigned) { return distance <= kth; });
  if (count == k) return;
  const unsigned last_tied = kth_smallest(count, k, [&](unsigned i) { return list.upper[i] < kth ? 0 : list.row[i]; });
  keep_if(list, count, [&](float distance, unsigned row) { return distance < kth || row <= last_tied; });
}

// For a query whose candidates did not fit: the block measures every row, a listful at a time.
__device__ void scan_exactly(const KnnBank& bank, Values query, const Candidates& list, unsigned k) {
  unsigned kept = 0;
  for (int64_t first = 0; first < bank.count; kept = k) {
    const unsigned rows = lesser<int64_t>(list.capacity - kept, bank.count - first);
    for (unsigned i = warp_index(); i < rows; i += kSelectThreads / 32) {
      const float distance = exact_distance(query, bank.rows + (first + i) * bank.width, bank.width);
      if (lane_index() == 0) list.put(kept + i, distance, distance, first + i);
    }
    __syncthreads();
    keep_nearest(list, kept + rows, k);
    first += rows;
  }
}

// One block a query.
__global__ void __launch_bounds__(kSelectThreads, 1) finish_kernel(KnnBank bank, KnnSearch search, Queries queries) {
  const int64_t query = blockIdx.x;
  const Progress progress = queries.progress[query];
  const Candidates list = queries.candidates.of(query);
  unsigned count = progress.count;
  if (count > list.capacity) {
    scan_exactly(bank, search.queries + query * bank.width, list, search.k);
    count = search.k;
  }
  if (search.kth) {
    const float kth = progress.finite ? kth_upper(list, count, search.k) : kNan;
    if (threadIdx.x == 0) search.kth[query] = kth;
    return;
  }
  if (progress.finite) keep_nearest(list, count, search.k);
  for (int i = threadIdx.x; i < search.k; i += kSelectThreads) {
    const uint64_t distance = __float_as_uint(progress.finite ? list.upper[i] : kNan);
    search.nearest[query * search.k + i] = distance << 32 | (progress.finite ? list.row[i] : ~0u);
  }
}

Queries lay_out(Arena& arena, int width, int count, int capacity) {
  const int64_t slots = int64_t{count} * capacity;
  return {count,
          arena.take<int8_t>(int64_t{count} * padded<int8_t>(width)),
          arena.take<CodeStats<float>>(count),
          arena.take<Progress>(count),
          {arena.take<float>(slots), arena.take<float>(slots), arena.take<unsigned>(slots),
           static_cast<unsigned>(capacity)}};
}

void encode(const KnnBank& bank, Values rows, int64_t count, int8_t* codes, CodeStats<float>* stats, Progress* progress,
            Stream stream) {
  launch(encode_kernel, {dim3(count), kEncodeThreads, encode_shared_bytes(bank.width), stream}, rows, bank.centre,
         bank.width, codes, stats, progress);
}

void filter(const KnnBank& bank, const Queries& queries, const Segment& segment, int64_t tiles, Stream stream) {
  if (queries.count <= 4) {
    launch(queries.count == 1 ? filter_dp4a_kernel<1> : filter_dp4a_kernel<4>, {dim3(tiles), kTileRows, 0, stream},
           bank, queries, segment);
  } else {
    const dim3 grid(tiles * ceil_div(queries.count, FilterTile::kRows));
    launch(filter_mma_kernel, {grid, FilterTile::kThreads, FilterTile::kSharedBytes, stream}, bank, queries, segment);
  }
}

}  // namespace

Knn::Knn(int device, const KnnBank& bank, Stream stream)
    : device_(device), multiprocessors_(multiprocessor_count(device)), bank_(bank) {
  DeviceGuard guard(device);
  reserve(filter_mma_kernel, FilterTile::kThreads, FilterTile::kSharedBytes);
  encode(bank, bank.rows, bank.count, bank.codes, bank.stats, nullptr, stream);
}

int64_t Knn::workspace_bytes(int queries, int capacity) const {
  Arena arena(nullptr);
  lay_out(arena, bank_.width, queries, capacity);
  return arena.used();
}

void Knn::run(const KnnSearch& search, void* workspace, Stream stream) const {
  DeviceGuard guard(device_);
  Arena arena(workspace);
  const Queries queries = lay_out(arena, bank_.width, search.count, search.capacity);
  const Launch block_per_query{dim3(search.count), kSelectThreads, sizeof(SelectStorage), stream};
  encode(bank_, search.queries, search.count, queries.codes, queries.stats, queries.progress, stream);

  const int64_t tiles = ceil_div(bank_.count, kTileRows);
  Segment segment{0, tiles, tiles * 5 / 8};
  while (std::gcd(segment.stride, tiles) != 1) ++segment.stride;
  // One tile more than k needs, since the bank's last, short tile may be among them.
  int64_t end = greater(ceil_div(search.first_segment, kTileRows), ceil_div(search.k, kTileRows) + 1);
  for (; segment.first < tiles; segment.first = end, end *= kSegmentGrowth) {
    if (3 * end > 2 * tiles && segment.first > 0) end = tiles;  // a short last segment is not worth its launches
    filter(bank_, queries, segment, lesser(end, tiles) - segment.first, stream);
    launch(tighten_kernel, block_per_query, queries, search.k);
  }

  const int blocks = lesser(ceil_div(16 * multiprocessors_, search.count), ceil_div(search.capacity, 32));
  const Launch rerank{dim3(blocks, search.count), kRerankThreads, 0, stream};
  const int span = lesser(2 * search.count, 32);
  launch(rerank_kernel, rerank, bank_, search.queries, queries, true, span);
  launch(tighten_kernel, block_per_query, queries, search.k);
  launch(rerank_kernel, rerank, bank_, search.queries, queries, false, span);
  launch(finish_kernel, block_per_query, bank_, search, queries);
}

}  // namespace trajkern::cuda
