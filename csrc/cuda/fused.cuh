// What the single-launch float32 ops share: tile shapes, a grid-wide product with a fused epilogue, and the launch.
#pragma once

#include "cuda/product.cuh"
#include "cuda/workspace.cuh"

namespace trajkern::cuda {

// From the smallest batch to the largest. Small tiles split each row over their warps, so that a few rows still fill
// the GPU. Each fits the 99 KB of shared memory that a block gets on every GPU from sm_80 on, and Turing's 64 KB.
using FusedTile0 = Tile<1, 1, 8, 1, 2, 5>;  // 16 x 16
using FusedTile1 = Tile<1, 2, 4, 2, 2, 5>;  // 32 x 32
using FusedTile2 = Tile<2, 4, 1, 2, 2, 4>;  // 64 x 64
using FusedTile3 = Tile<4, 2, 1, 2, 4, 4>;  // 128 x 64
using FusedTiles = TileList<FusedTile0, FusedTile1, FusedTile2, FusedTile3>;
static_assert(FusedTiles::kCount == kFusedTileCount);
constexpr int kFusedThreads = 256, kLeastTileColumns = FusedTile0::kColumns;

// Turing's copies pass through registers, so there a block needs more than half of them.
#define TRAJKERN_FUSED_BOUNDS __launch_bounds__(kFusedThreads, is_turing() ? 1 : 2)

template <class Shape>
constexpr int kResultPitch = Shape::kColumns + 8;

// The results of a tile take the place of its stages.
template <class Shape>
int fused_shared_bytes(bool turing) {
  return greater(Shape::ring_bytes(turing), Shape::kWarpsK * Shape::kRows * kResultPitch<Shape> * 4);
}

template <class Shape>
__host__ __device__ int tile_count(int rows, int columns) {
  return (rows + Shape::kRows - 1) / Shape::kRows * ((columns + Shape::kColumns - 1) / Shape::kColumns);
}

// The largest shape that still gives most multiprocessors a tile.
inline int choose_tile(const Residency& residency, int rows, int columns) {
  int chosen = 0;
  for (int tile = 1; tile < kFusedTileCount; ++tile) {
    FusedTiles::with(tile, [&](auto shape) {
      using Shape = decltype(shape);
      if (2 * rows > Shape::kRows && 4 * tile_count<Shape>(rows, columns) >= 3 * residency.multiprocessors) {
        chosen = tile;
      }
    });
  }
  return chosen;
}

// A cooperative launch may not have more blocks than can be resident together.
template <class KernelFor>
Residency measure_residency(int device, KernelFor kernel_for) {
  DeviceGuard guard(device);
  Residency residency{is_turing_code(kernel_for(FusedTile0{})), multiprocessor_count(device), {}};
  for (int tile = 0; tile < kFusedTileCount; ++tile) {
    FusedTiles::with(tile, [&](auto shape) {
      using Shape = decltype(shape);
      static_assert(Shape::kThreads == kFusedThreads);
      const int bytes = fused_shared_bytes<Shape>(residency.turing);
      residency.blocks[tile] = residency.multiprocessors * reserve(kernel_for(shape), kFusedThreads, bytes);
    });
  }
  return residency;
}

template <class Shape>
Launch fused_launch(const Residency& residency, int tile, int tasks, Stream stream) {
  return {dim3(lesser(tasks, residency.blocks[tile])), kFusedThreads, fused_shared_bytes<Shape>(residency.turing),
          stream, true};
}

struct Product {
  const float* a;
  int rows;
  const float* b;
  int columns;
  int padded_width;
  bool triangular = false;  // row j of b is zero before column j
};

// Leaves one tile of a * b^T in shared memory, for `tile_result`.
template <class Shape>
__device__ void compute_tile(const Product& product, int first_row, int first_column) {
  float sums[Shape::kFragsM][Shape::kFragsN][4] = {};
  __syncthreads();  // the last tile's results are still being read
  multiply_tile<Shape>(sums, {product.a, product.rows, product.padded_width, first_row},
                       {product.b, product.columns, product.padded_width, first_column},
                       product.triangular ? 4 * first_column : 0);
  __syncthreads();  // the results overwrite the stages
  float* results = reinterpret_cast<float*>(shared_memory()) + Shape::warp_column() +
                   (Shape::warp_slice() * Shape::kRows + Shape::warp_row()) * kResultPitch<Shape>;
#pragma unroll
  for (int pair = 0; pair < 2 * Shape::kFragsM * Shape::kFragsN; ++pair) {
    const int m = pair / 2 / Shape::kFragsN, n = pair / 2 % Shape::kFragsN, i = pair % 2 * 2;
    *reinterpret_cast<float2*>(results + result_row(m, i) * kResultPitch<Shape> + result_column(n, i)) = {
        sums[m][n][i], sums[m][n][i + 1]};
  }
  __syncthreads();
}

template <class Shape>
__device__ float tile_result(int row, int column) {
  const float* results = reinterpret_cast<const float*>(shared_memory());
  float sum = 0;
#pragma unroll
  for (int slice = 0; slice < Shape::kWarpsK; ++slice) {
    sum += results[(slice * Shape::kRows + row) * kResultPitch<Shape> + column];
  }
  return sum;
}

// Calls epilogue(row, column, value) on each element of the tile that was just computed. Unless `row_sums` is null,
// what it returns is added up along the tile's rows, for `add_row_sums`. Each row has `parts` sums there.
template <class Shape, class Epilogue>
__device__ void for_each_in_tile(const Product& product, int first_row, int first_column, float* row_sums,
                                 int64_t parts, Epilogue epilogue) {
  constexpr int kLanesPerRow = lesser(32, Shape::kColumns);
#pragma unroll 4
  for (int pass = 0; pass < Shape::kRows; pass += kFusedThreads / kLanesPerRow) {
    const int row = pass + threadIdx.x / kLanesPerRow;
    const bool row_exists = first_row + row < product.rows;
    float sum = 0;
#pragma unroll
    for (int part = 0; part < Shape::kColumns; part += kLanesPerRow) {
      const int column = part + threadIdx.x % kLanesPerRow;
      if (row_exists && first_column + column < product.columns) {
        sum += epilogue(first_row + row, first_column + column, tile_result<Shape>(row, column));
      }
    }
    if (!row_sums) continue;
    sum = warp_reduce<kLanesPerRow>(sum, Sum{});
    if (row_exists && threadIdx.x % kLanesPerRow == 0) {
      row_sums[(first_row + row) * parts + first_column / Shape::kColumns] = sum;
    }
  }
}

// The same for all of a * b^T, with tiles spread over the grid.
template <class Shape, class Epilogue>
__device__ void for_each_element(const Product& product, float* row_sums, Epilogue epilogue) {
  const int row_tiles = (product.rows + Shape::kRows - 1) / Shape::kRows;
  const int tiles = tile_count<Shape>(product.rows, product.columns);
  // Odd rounds run backwards, which evens out a triangle's long and short tiles.
  for (int round = 0; round * gridDim.x < static_cast<unsigned>(tiles); ++round) {
    const int tile = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (tile >= tiles) break;
    const int first_row = tile % row_tiles * Shape::kRows, first_column = tile / row_tiles * Shape::kColumns;
    compute_tile<Shape>(product, first_row, first_column);
    for_each_in_tile<Shape>(product, first_row, first_column, row_sums, ceil_div(product.columns, Shape::kColumns),
                            epilogue);
  }
}

// Calls store(row, total) once a row. The order of addition is fixed, so a result repeats exactly.
template <class Shape, class Store>
__device__ void add_row_sums(int rows, int columns, const float* row_sums, Store store) {
  const int64_t parts = ceil_div(columns, Shape::kColumns);
  for (int row = warp_index() * gridDim.x + blockIdx.x; row < rows; row += gridDim.x * (kFusedThreads / 32)) {
    float sum = 0;
#pragma unroll 4
    for (int part = lane_index(); part < parts; part += 32) sum += row_sums[row * parts + part];
    sum = warp_reduce(sum, Sum{});
    if (lane_index() == 0) store(row, sum);
  }
}

}  // namespace trajkern::cuda
