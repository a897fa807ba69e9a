// Encodes a bank, and prepares an encoded one for searching.
#include <stdexcept>

#include "cpu/knn.h"

namespace trajkern::cpu {
namespace {

std::vector<uint32_t> checked_order(const KnnBank& bank) {
  if (bank.count > INT32_MAX) throw std::invalid_argument("a bank may have at most 2^31 - 1 rows");
  std::vector<uint32_t> order(bank.count);
  std::vector<bool> seen(bank.count);
  for (int64_t i = 0; i < bank.count; ++i) {
    const int64_t row = bank.order[i];
    if (row < 0 || row >= bank.count || seen[row])
      throw std::invalid_argument("the bank's order must name each row once");
    order[i] = row, seen[row] = true;
  }
  return order;
}

// A negative error would turn an interval inside out, and the search orders its ends as numbers that are not negative.
void check_stats(const PanelStats& stats) {
  bool sound = true;
  for (int i = 0; i < kPanel; ++i) {
    sound &= stats.norm2[i] >= 0;
    for (const PanelStats::Part* part : {&stats.head, &stats.tail}) {
      sound &= part->scale[i] >= 0 && part->error[i] >= 0 && part->reach[i] >= 0;
    }
  }
  if (!sound) throw std::invalid_argument("the bank's stats must not be negative or NaN");
}

void put_part(const CodedQuery::Part& part, int words, int column, Word* panel, PanelStats::Part& stats) {
  for (int64_t i = 0; i < words; ++i) panel[i * kPanel + column] = part.codes[i] ^ 0x01010101u * kCodeBias;
  stats.scale[column] = part.stats.scale, stats.error[column] = part.stats.error,
  stats.reach[column] = part.stats.reach;
}

}  // namespace

void encode_bank(const Target& target, const KnnBank& bank, int threads) {
  const Coder coder(target, bank.width, bank.head, bank.centre, bank.mirror);
  const std::vector<uint32_t> order = checked_order(bank);
  const int head_words = coder.head() / 4, tail_words = coder.tail() / 4;
  parallel_for(threads_for(threads, 50.0 * bank.count * bank.width), bank.panels(), [&](int64_t panel, int) {
    TRAJKERN_THREAD_LOCAL(Buffer<Word>, buffer);
    const Rows<Word> scratch(buffer, kPanel, head_words + tail_words);
    Word* codes[kPanel];
    for (int row = 0; row < kPanel; ++row) codes[row] = scratch[row];
    float* centroid = bank.centroids + panel * (bank.head + 1);
    std::fill_n(centroid, bank.head + 1, 0.f);

    // The last row fills the last panel; the search ignores those copies.
    const auto source = [&](int row) {
      return bank.rows + int64_t{order[lesser(panel * kPanel + row, bank.count - 1)]} * bank.width;
    };
    coder.encode(1, kPanel, source, 127, codes, [&](int row, const CodedQuery& coded, const float* head) {
      PanelStats& stats = bank.stats[panel];
      stats.norm2[row] = coded.norm2;
      put_part(coded.head, head_words, row, bank.heads + panel * head_words * kPanel, stats.head);
      put_part(coded.tail, tail_words, row, bank.tails + panel * tail_words * kPanel, stats.tail);
      target.add_scaled(head, 1.f / kPanel, bank.head, centroid);
      centroid[bank.head] += coded.norm2 / kPanel;
    });
  });
}

Knn::Knn(const Target& target, const KnnBank& bank)
    : target_(target),
      bank_(bank),
      order_(checked_order(bank)),
      coder_(target, bank.width, bank.head, bank.centre, bank.mirror),
      centroids_(target, bank.head ? bank.panels() : 0, bank.head, Form::kDense,
                 [&](int64_t panel, int i) { return bank.centroids[panel * (bank.head + 1) + i]; }),
      mean_norms2_(round_up(bank.panels(), kPanel)) {
  for (int64_t panel = 0; panel < bank.panels(); ++panel) {
    check_stats(bank.stats[panel]);
    mean_norms2_[panel] = bank.centroids[panel * (bank.head + 1) + bank.head];
  }
}

}  // namespace trajkern::cpu
