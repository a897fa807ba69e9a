// The CUDA launchers, with no CUDA header. They own no memory: every pointer is to device memory that the caller keeps
// alive. They only enqueue work on `stream`, so they can be captured in a graph.
#pragma once

#include "common/formula.h"
#include "common/int8_bound.h"

namespace trajkern::cuda {

using Stream = void*;

// CUDA versions, as 1000 * major + 10 * minor. The driver's is the newest that it supports, or 0 if there is none.
int toolkit_version();
int driver_version();

// Rows of the matrices marked "padded" are zero-filled to a multiple of this.
constexpr int kSliceBytes = 64;

template <class T>
TRAJKERN_INLINE int padded(int width) {
  return static_cast<int>(round_up(width, kSliceBytes / sizeof(T)));
}

constexpr int kFusedTileCount = 4, kFilterTileCount = 3, kChooseTile = -1;

struct Residency {
  bool turing;
  int multiprocessors;
  int blocks[kFusedTileCount];
};

// These two lists travel in a launch's parameters, which hold 4 KB.
constexpr int kMaxFormulaArrays = 32, kMaxRootStates = 96;

struct FormulaArrays {
  formula::Array each[kMaxFormulaArrays];
};

int64_t formula_workspace_bytes(int scratch_size, int64_t batch);
void run_formula(int device, const formula::Program& program, const FormulaArrays& arrays, int64_t batch,
                 void* workspace, Stream stream);

struct RootState {
  const float* values;  // (batch, columns), with rows `pitch` apart
  int64_t pitch;
  int columns, kept;
  int64_t first_column;  // in the path
};

struct RootStates {
  RootState each[kMaxRootStates];
};

void fold_roots(int device, const RootState* states, int count, int64_t batch, float* path, int64_t path_width,
                Stream stream);

struct SurpriseModel {
  int classes, layers, width, hidden;
  Values routes;       // (classes, layers, width)
  const float* w1;     // (hidden, width), padded
  const float* bias1;  // (layers - 1, hidden): w1 * depth + b1
  const float* w2;     // (width, hidden), padded
  const float* b2;     // (width)
  const float* scale;  // (layers - 1, width): 1 / sqrt(variance)
};

class Surprise {
 public:
  Surprise(int device, const SurpriseModel& model);
  int64_t workspace_bytes(int64_t batch) const;
  void run(Values states, const int64_t* classes, int64_t batch, float* terms, void* workspace, int tile,
           Stream stream) const;

  // The stages of `run`, for at most `max_batch` samples. Rows are ordered by layer, then by sample.
  int64_t max_batch() const;
  // Fills `residuals` (layers * batch, width), padded.
  void subtract(Values states, const int64_t* classes, int batch, float* residuals, Stream stream) const;
  // In place, on the product of w1 with all but the last layer's residuals.
  void activate(int batch, float* hidden, Stream stream) const;
  // `products` is w2 times `hidden`.
  void add_errors(int batch, const float* residuals, const float* products, float* terms, Stream stream) const;

 private:
  int device_;
  SurpriseModel model_;
  Residency residency_;
};

// Where a block's state starts in a path, and in one whose states are padded, and where the matrix that predicts it
// does.
struct PathBlock {
  int64_t width, first_column, first_padded_column, first_weight;
};

struct LinearSurpriseModel {
  int classes, layers;
  int widest;                   // of the blocks after the first
  int64_t width, padded_width;  // of a path
  Values routes;                // (classes, width)
  const PathBlock* blocks;      // (layers)
  const float* weights;         // each transition's matrix in turn, padded
  const float* scale;           // 1 / sqrt(variance), for each column after the first block's
};

class LinearSurprise {
 public:
  LinearSurprise(int device, const LinearSurpriseModel& model);
  int64_t workspace_bytes(int64_t batch) const;
  void run(Values paths, const int64_t* classes, int64_t batch, float* terms, void* workspace, int tile,
           Stream stream) const;

 private:
  int device_;
  LinearSurpriseModel model_;
  int64_t max_batch_;
  Residency residency_;
};

// A singular factor before rounding, which would leak the directions that it ignores.
struct ExactFactor {
  const double* entries;      // (rank, width); null if nothing can leak
  const float* column_norms;  // (width)
};

struct MahalanobisModel {
  int classes, width, rank, background_rank;
  Values means;                    // (classes, width)
  const double* centre;            // (width)
  const double* exact_weights;     // (classes, width)
  const double* exact_offsets;     // (classes)
  const float* weights;            // (classes, width), padded
  const float* offsets;            // (classes)
  const float* weight_norms;       // (classes)
  const float* factor;             // (rank, width), padded, upper triangular
  const float* background_factor;  // (background_rank, width), likewise
  const float* whitened_means;     // (classes, rank): factor * (mean - centre)
  const float* column_norms;       // (width): of the factor
  ExactFactor exact_factor, exact_background;
};

class Mahalanobis {
 public:
  Mahalanobis(int device, const MahalanobisModel& model);
  int64_t workspace_bytes(int64_t batch) const;
  // `background` may be null.
  void run(Values x, int64_t batch, float* distances, int64_t* classes, float* background, void* workspace, int tile,
           Stream stream) const;

  // The same with one grid barrier in place of four, for at most `max_small_batch` samples, which can be 0.
  int max_small_batch() const;
  void run_small(Values x, int batch, float* distances, int64_t* classes, float* background, void* workspace,
                 Stream stream) const;

 private:
  int device_;
  MahalanobisModel model_;
  Residency residency_;
  int small_batch_blocks_;
};

// A row must fit a block's default shared memory while it is rotated.
constexpr int kMaxKnnWidth = 12032;

struct KnnBank {
  int64_t count;
  int width;
  Values rows;              // (count, width)
  Values centre;            // (width)
  int8_t* codes;            // (count, width), padded
  CodeStats<float>* stats;  // (count)
};

struct KnnSearch {
  Values queries;
  int count;
  int k;
  int capacity;       // candidates held for a query: more than k, or the whole bank
  int first_segment;  // rows scanned before there is a threshold
  int growth;         // how many times more rows have been scanned after each further segment
  int tile;
  unsigned* overflows;  // null, or a counter of the queries that needed the full scan
  float* distances;     // (count, k), ascending, or without `indices` only each query's k-th
  int64_t* indices;     // (count, k), or null
  // Rows that are farther count as absent: a neighbour that is then missing gets this distance, and the index -1.
  float at_most = kInfinity;
};

class Knn {
 public:
  // Fills the bank's codes and stats.
  Knn(int device, const KnnBank& bank, Stream stream);
  int64_t workspace_bytes(int queries, int capacity) const;
  void run(const KnnSearch& search, void* workspace, Stream stream) const;

 private:
  int device_, multiprocessors_;
  bool turing_;
  KnnBank bank_;
};

}  // namespace trajkern::cuda
