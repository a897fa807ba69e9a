#include "cpu/knn_candidates.h"

#include <numeric>
#include <stdexcept>

namespace trajkern::cpu {
namespace {

constexpr auto kLower = [](const Candidate& c) { return c.lower; };
constexpr auto kUpper = [](const Candidate& c) { return c.upper; };
constexpr auto kMiddle = [](const Candidate& c) { return 0.5f * c.lower + 0.5f * c.upper; };
constexpr auto kNearer = [](const Candidate& a, const Candidate& b) {
  return a.upper != b.upper ? a.upper < b.upper : a.row < b.row;
};

template <class Key>
float kth(const Target& target, const Candidates& list, int64_t k, Key key) {
  if (k < 1 || k > static_cast<int64_t>(list.size())) throw_mismatch();
  thread_local Buffer<float> buffer;
  float* keys = buffer.reserve(list.capacity());
  std::transform(list.begin(), list.end(), keys, key);
  return target.kth_smallest(keys, list.size(), k);
}

// Without a branch, which would be mispredicted for every second candidate.
template <class Keep>
void keep_if(Candidates& list, Keep keep) {
  Candidate* next = list.data();
  for (const Candidate candidate : list) *next = candidate, next += keep(candidate);
  list.resize(next - list.data());
}

template <class Key>
float tighten_by(const Target& target, Candidates& list, int64_t k, Key key) {
  if (static_cast<int64_t>(list.size()) < k) return kInfinity;
  const float threshold = kth(target, list, k, key);
  keep_if(list, [=](const Candidate& c) { return c.lower <= threshold; });
  return threshold;
}

struct Job {
  Candidate* candidate;
  uint32_t row, query;
};

// Measures each query's first `counts[query]` candidates in the order of the bank, so that a row is fetched once.
void measure_fronts(const Target& target, const KnnBank& bank, const KnnSearch& search, Candidates* lists,
                    const std::vector<int64_t>& counts, int threads) {
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  int shift = 0;
  while (bank.count >> shift > total) ++shift;
  std::vector<int64_t> starts((bank.count >> shift) + 2);
  const auto for_each_job = [&](auto visit) {
    for (uint32_t query = 0; query < search.count; ++query) {
      for (int64_t i = 0; i < counts[query]; ++i) visit(Job{&lists[query][i], lists[query][i].row, query});
    }
  };
  for_each_job([&](Job job) { ++starts[(int64_t{job.row} >> shift) + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const Buffer<Job> jobs(total);
  for_each_job([&](Job job) { jobs.data()[starts[int64_t{job.row} >> shift]++] = job; });

  const int64_t run = std::clamp<int64_t>(total / (8 * threads), 1, 1024);
  parallel_for(threads_for(threads, 16.0 * total * bank.width), ceil_div(total, run), [&](int64_t task, int) {
    for (int64_t i = task * run; i < lesser(total, (task + 1) * run); ++i) {
      const Job& job = jobs.data()[i];
      const Job& later = jobs.data()[lesser(i + 2, total - 1)];
      __builtin_prefetch(later.candidate, 1);
      __builtin_prefetch((bank.rows + int64_t{later.row} * bank.width).data);
      measure(target, bank, search.queries + int64_t{job.query} * bank.width, *job.candidate);
    }
  });
}

}  // namespace

void throw_mismatch() { throw std::invalid_argument("the bank's codes do not match its rows: its index is damaged"); }

void measure(const Target& target, const KnnBank& bank, Values query, Candidate& candidate) {
  const float distance = target.distance(query, bank.rows + int64_t{candidate.row} * bank.width, bank.width);
  candidate.lower = candidate.upper = distance == distance ? distance : kInfinity;  // NaN would break the sorting
}

float tighten(const Target& target, Candidates& list, int64_t k) { return tighten_by(target, list, k, kUpper); }

float tighten_boldly(const Target& target, Candidates& list, int64_t k, float share) {
  return tighten_by(target, list, k, [=](const Candidate& c) {
    return c.lower == c.upper ? c.upper : c.lower + share * (c.upper - c.lower);
  });
}

float keep_nearest(const Target& target, const KnnBank& bank, Values query, Candidates& list, int64_t k) {
  for (Candidate& candidate : list) {
    if (candidate.lower != candidate.upper) measure(target, bank, query, candidate);
  }
  std::nth_element(list.begin(), list.begin() + k - 1, list.end(), kNearer);
  list.resize(k);
  return list.back().upper;
}

void rerank(const Target& target, const KnnBank& bank, const KnnSearch& search, Candidates* lists, int threads) {
  const bool kth_only = !search.indices;
  std::vector<int64_t> ranks(search.count, search.k), counts(search.count);
  const auto for_each_list = [&](auto visit) {
    parallel_for(threads, search.count, [&](int64_t query, int) {
      if (!lists[query].empty()) visit(query, lists[query], ranks[query]);
    });
  };

  // Estimates are far better than their bounds. So the first round measures only the rows whose bounds hold the
  // estimated k-th distance, which leaves few undecided for the second.
  for (const bool first_round : {true, false}) {
    for_each_list([&](int64_t query, Candidates& list, int64_t& rank) {
      tighten(target, list, rank);
      if (kth_only) {  // rows that are surely nearer than the k-th need only be counted
        const float floor = kth(target, list, rank, kLower);
        const size_t before = list.size();
        keep_if(list, [=](const Candidate& c) { return c.upper >= floor; });
        rank -= before - list.size();
      }
      const float guess = kth(target, list, rank, kMiddle);
      const auto wanted = [=](const Candidate& c) {
        return c.lower != c.upper && (!first_round || (c.lower <= guess && (!kth_only || c.upper >= guess)));
      };
      counts[query] = std::partition(list.begin(), list.end(), wanted) - list.begin();
    });
    measure_fronts(target, bank, search, lists, counts, threads);
  }

  const int64_t columns = kth_only ? 1 : search.k;
  std::fill_n(search.distances, search.count * columns, kNan);
  if (!kth_only) std::fill_n(search.indices, search.count * columns, -1);
  for_each_list([&](int64_t query, Candidates& list, int64_t rank) {
    search.distances[query * columns] = tighten(target, list, rank);
    if (kth_only) return;
    std::sort(list.begin(), list.end(), kNearer);
    for (int64_t i = 0; i < search.k; ++i) {
      search.distances[query * columns + i] = list[i].upper, search.indices[query * columns + i] = list[i].row;
    }
  });
}

}  // namespace trajkern::cpu
