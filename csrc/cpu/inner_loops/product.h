// The tile product, for every word type. Each result is one chain of additions along the depth, whatever the number of
// rows, which is why a score does not depend on its batch.
#pragma once

namespace trajkern::cpu {
namespace {

struct FloatProduct {
  using Sums = Floats;
  static constexpr int kRows = kFloatRows;
  static TRAJKERN_INLINE Floats add(Floats sums, Words column, const void* row) {
    return multiply_add(Floats(column), splat(load<float>(row)), sums);
  }
};

struct CodeProduct {
  using Sums = Words;
  static constexpr int kRows = kCodeRows;
  static TRAJKERN_INLINE Words add(Words sums, Words column, const void* row) {
    return add_code_products(sums, column, splat<Words>(load<Word>(row)));
  }
};

#ifdef TRAJKERN_HAS_BFLOAT16
struct Bfloat16Product {
  using Sums = Floats;
  static constexpr int kRows = kFloatRows;
  static TRAJKERN_INLINE Floats add(Floats sums, Words column, const void* row) {
    return add_bfloat16_products(sums, column, splat<Words>(load<Word>(row)));
  }
};
#endif

// The most vectors across, of those that divide a panel, whose sums fit the registers.
constexpr int vectors_across(int rows) {
  int vectors = kPanel / kLanes;
  while (rows * vectors > kSumVectors) vectors /= 2;
  return vectors;
}

// Far enough to cover the latency of main memory at the rate of a full tile.
constexpr int kPrefetchBytes = 4096;

template <class Product, int Rows>
__attribute__((noinline)) void multiply_rows(const void* const* rows, const Word* panel, int depth, Word* tile) {
  constexpr int kVectors = vectors_across(Rows);
  const Word* row[Rows];
  for (int r = 0; r < Rows; ++r) row[r] = static_cast<const Word*>(rows[r]);
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    typename Product::Sums sums[Rows][kVectors] = {};
    const Word* columns = panel + first;
    for (int64_t i = 0; i < depth; ++i, columns += kPanel) {
      for (int line = 0; line < kVectors * kLanes; line += 16) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(columns + line) + kPrefetchBytes));
      }
      Words column[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) column[v] = load<Words>(columns + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Product::add(sums[r][v], column[v], row[r] + i);
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store(tile + r * kPanel + first + v * kLanes, sums[r][v]);
    }
  }
}

template <class Product, class Result, int Rows = Product::kRows>
void multiply(const void* const* rows, int count, const Word* panel, int depth, Result* tile) {
  for (; count >= Rows; count -= Rows, rows += Rows, tile += Rows * kPanel) {
    multiply_rows<Product, Rows>(rows, panel, depth, reinterpret_cast<Word*>(tile));
  }
  if constexpr (Rows > 1) {
    if (count > 0) multiply<Product, Result, Rows - 1>(rows, count, panel, depth, tile);
  }
}

}  // namespace
}  // namespace trajkern::cpu
