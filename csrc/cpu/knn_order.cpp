#include "cpu/knn_order.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/threads.h"

namespace trajkern::cpu {
namespace {

using Key = std::array<float, kKeyWidth>;

// A group's widest direction comes from this many steps of power iteration, on at most this many of its rows.
constexpr int kIterations = 3, kSampleRows = 128;

struct Entry {
  float position;
  uint32_t row;
};

struct Group {
  Entry *first, *last;
};

float dot(const float* a, const Key& b) {
  constexpr int kChains = 8;  // separate sums, which the compiler may put in vectors
  float sums[kChains] = {};
  for (int i = 0; i < kKeyWidth; i += kChains) {
    for (int j = 0; j < kChains; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}

void add_scaled(const Key& key, float scale, Key& sum) {
  for (int i = 0; i < kKeyWidth; ++i) sum[i] += scale * key[i];
}

Key widest_direction(const float* keys, Group group) {
  const int64_t size = group.last - group.first;
  const int count = lesser<int64_t>(size / 4, kSampleRows);
  Key sample[kSampleRows], mean{};
  for (int i = 0; i < count; ++i) {
    std::copy_n(keys + int64_t{group.first[i * size / count].row} * kKeyWidth, kKeyWidth, sample[i].begin());
    add_scaled(sample[i], 1.f / count, mean);
  }
  for (int i = 0; i < count; ++i) add_scaled(mean, -1, sample[i]);
  Key direction = sample[0];
  for (int step = 0; step < kIterations; ++step) {
    const float scale = 1 / std::sqrt(dot(direction.data(), direction));
    Key next{};
    for (int i = 0; i < count; ++i) add_scaled(sample[i], scale * dot(sample[i].data(), direction), next);
    direction = next;
  }
  return direction;
}

// Returns where the second half begins, which is at a whole panel.
Entry* halve(const float* keys, Group group) {
  const Key direction = widest_direction(keys, group);
  for (Entry* entry = group.first; entry < group.last; ++entry) {
    const float* later = keys + int64_t{entry[lesser<int64_t>(8, group.last - entry - 1)].row} * kKeyWidth;
    for (int i = 0; i < kKeyWidth; i += 16) __builtin_prefetch(later + i);
    const float position = dot(keys + int64_t{entry->row} * kKeyWidth, direction);
    entry->position = position == position ? position : 0;  // NaN would break the selection
  }
  Entry* middle = group.first + ceil_div(group.last - group.first, kPanel) / 2 * kPanel;
  std::nth_element(group.first, middle, group.last, [](Entry a, Entry b) { return a.position < b.position; });
  return middle;
}

}  // namespace

void order_rows(const float* keys, int64_t count, int64_t* order, int threads) {
  std::vector<Entry> entries(count);
  for (int64_t row = 0; row < count; ++row) entries[row].row = row;
  std::vector<Group> groups{{entries.data(), entries.data() + count}};
  const auto is_one_panel = [](Group group) { return group.last - group.first <= kPanel; };
  while (!groups.empty()) {
    groups.erase(std::remove_if(groups.begin(), groups.end(), is_one_panel), groups.end());
    std::vector<Group> halves(2 * groups.size());
    parallel_for(threads, groups.size(), [&](int64_t i, int) {
      Entry* middle = halve(keys, groups[i]);
      halves[2 * i] = {groups[i].first, middle}, halves[2 * i + 1] = {middle, groups[i].last};
    });
    groups = std::move(halves);
  }
  for (int64_t i = 0; i < count; ++i) order[i] = entries[i].row;
}

}  // namespace trajkern::cpu
