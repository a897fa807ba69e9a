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

// A float64 fills two words, so a panel has half as many columns.
struct DoubleProduct {
  using Sums = double __attribute__((vector_size(4 * kLanes)));
  static constexpr int kRows = kFloatRows;
  static TRAJKERN_INLINE Sums add(Sums sums, Words column, const void* row) {
#ifdef __FP_FAST_FMA
    Sums result;
    for (int i = 0; i < kLanes / 2; ++i) result[i] = __builtin_fma(Sums(column)[i], load<double>(row), sums[i]);
    return result;
#else
    return Sums(column) * load<double>(row) + sums;
#endif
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
constexpr int kRowsInRegisters = 9;

template <class Product, class Input, int Rows, int MaxVectors>
__attribute__((noinline)) void multiply_rows(const void* const* rows, const Word* panel, int depth, int words,
                                             uintptr_t later, Word* tile) {
  constexpr int kVectors = lesser(vectors_across(Rows), MaxVectors);
  // The index counts up to zero, which saves a register that the largest tile needs.
  const Input* row[Rows];
  // GCC would keep the addresses that still do not fit in vectors, and moving them back takes a multiplier's port.
  const Input* volatile row_in_memory[Rows];
  for (int r = 0; r < Rows; ++r) row[r] = static_cast<const Input*>(rows[r]) + depth;
  for (int r = kRowsInRegisters; r < Rows; ++r) row_in_memory[r] = row[r];
  later += int64_t{depth} * kLaterBytes;
  for (int first = 0; first < words; first += kVectors * kLanes) {
    typename Product::Sums sums[Rows][kVectors] = {};
    const Word* columns = panel + first;
    for (int64_t i = -depth; i < 0; ++i, columns += kPanel) {
      for (int line = 0; line < kVectors * kLanes; line += 16) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(columns + line) + kPrefetchBytes));
      }
      // Only a tile of full height outruns the last-level cache.
      if (Rows == kTileRows) __builtin_prefetch(reinterpret_cast<const void*>(later + i * kLaterBytes), 0, 2);
      Words column[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) column[v] = load<Words>(columns + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        if (r >= kRowsInRegisters) row[r] = row_in_memory[r];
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

// Multiplies by at least the first `words` of the panel's width.
template <class Product, class Input, int Rows = Product::kRows, int MaxVectors = kPanel>
void multiply_tile(const void* const* rows, int count, const Word* panel, int depth, int words, uintptr_t later,
                   Word* tile) {
  for (; count >= Rows; count -= Rows, rows += Rows, tile += Rows * kPanel) {
    multiply_rows<Product, Input, Rows, MaxVectors>(rows, panel, depth, words, later, tile);
  }
  if constexpr (Rows > 1) {
    if (count > 0) multiply_tile<Product, Input, Rows - 1, MaxVectors>(rows, count, panel, depth, words, later, tile);
  }
}

template <class Product, class Result>
void multiply(const void* const* rows, int count, const Word* panel, int depth, Result* tile, uintptr_t later = 0) {
  multiply_tile<Product, Word>(rows, count, panel, depth, kPanel, later ? later : reinterpret_cast<uintptr_t>(panel),
                               reinterpret_cast<Word*>(tile));
}

void multiply_doubles(const void* const* rows, int count, const double* panel, int depth, int columns, double* tile) {
  const auto run = 2 * columns <= kLanes ? multiply_tile<DoubleProduct, double, DoubleProduct::kRows, 1>
                                         : multiply_tile<DoubleProduct, double>;
  run(rows, count, reinterpret_cast<const Word*>(panel), depth, 2 * columns, reinterpret_cast<uintptr_t>(panel),
      reinterpret_cast<Word*>(tile));
}

}  // namespace
}  // namespace trajkern::cpu
