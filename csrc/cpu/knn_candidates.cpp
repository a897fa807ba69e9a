#include "cpu/knn_candidates.h"

#include <numeric>
#include <stdexcept>
#include <utility>

namespace trajkern::cpu {
namespace {

constexpr auto kLower = [](const Candidate& c) { return c.lower; };
constexpr auto kUpper = [](const Candidate& c) { return c.upper; };
constexpr auto kMiddle = [](const Candidate& c) { return 0.5f * c.lower + 0.5f * c.upper; };

template <class Key>
float kth(const Target& target, const Candidates& list, int64_t k, Key key) {
  if (k < 1 || k > static_cast<int64_t>(list.size())) throw_mismatch();
  if (k <= FewLeast::kMost) {
    FewLeast least;
    for (const Candidate& candidate : list) least.add(key(candidate), k);
    return least.kth(k);
  }
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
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

constexpr int64_t kStretchValues = 1 << 16;

struct Job {
  Candidate* candidate;
  uint32_t row, query;
};

void measure_jobs(const Target& target, const KnnBank& bank, Values queries, const Job* jobs, int64_t count) {
  int64_t i = 0;
  for (; !queries.wide && !bank.rows.wide && i + kPairsAtOnce <= count; i += kPairsAtOnce) {
    const float *query[kPairsAtOnce], *row[kPairsAtOnce];
    for (int pair = 0; pair < kPairsAtOnce; ++pair) {
      query[pair] = queries.floats() + int64_t{jobs[i + pair].query} * bank.width;
      row[pair] = bank.rows.floats() + int64_t{jobs[i + pair].row} * bank.width;
      const Job& later = jobs[lesser(i + pair + kPairsAtOnce, count - 1)];
      __builtin_prefetch(later.candidate, 1);
      __builtin_prefetch(bank.rows.floats() + int64_t{later.row} * bank.width);
    }
    float distances[kPairsAtOnce];
    target.pair_distances(query, row, bank.width, distances);
    for (int pair = 0; pair < kPairsAtOnce; ++pair)
      *jobs[i + pair].candidate = measured(jobs[i + pair].row, distances[pair]);
  }
  for (; i < count; ++i) measure(target, bank, queries + int64_t{jobs[i].query} * bank.width, *jobs[i].candidate);
}

// Measures each query's first `counts[query]` candidates, a stretch of the bank at a time, so that a row is fetched
// once. A stretch's rows fit the second cache, and within it each query's jobs are together.
void measure_fronts(const Target& target, const KnnBank& bank, const KnnSearch& search, Candidates* lists,
                    const std::vector<int64_t>& counts, int threads) {
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  if (total == 0) return;
  int shift = 0;
  while (bank.count >> shift > total || int64_t{bank.width} << shift <= kStretchValues / 2) ++shift;
  const int64_t parts = total < 1 << 14 ? 1 : lesser<int64_t>(threads, 8), stretches = (bank.count >> shift) + 1;
  std::vector<int64_t> starts(parts * stretches);
  const auto for_each_job = [&](auto visit) {
    parallel_for(threads, parts, [&](int64_t part, int) {
      for (uint32_t query = search.count * part / parts; query < search.count * (part + 1) / parts; ++query) {
        for (Candidate* candidate = lists[query].data(); candidate < lists[query].data() + counts[query]; ++candidate) {
          visit(Job{candidate, candidate->row, query}, starts[part * stretches + (int64_t{candidate->row} >> shift)]);
        }
      }
    });
  };
  for_each_job([](Job, int64_t& count) { ++count; });
  for (int64_t stretch = 0, start = 0; stretch < stretches; ++stretch) {
    for (int64_t part = 0; part < parts; ++part) start += std::exchange(starts[part * stretches + stretch], start);
  }
  const Buffer<Job> jobs(total);
  for_each_job([&](Job job, int64_t& next) { jobs.data()[next++] = job; });

  const int64_t run = std::clamp<int64_t>(total / (8 * threads), kPairsAtOnce, 2048);
  parallel_for(threads_for(threads, 16.0 * total * bank.width), ceil_div(total, run), [&](int64_t task, int) {
    measure_jobs(target, bank, search.queries, jobs.data() + task * run, lesser(run, total - task * run));
  });
}

}  // namespace

void throw_mismatch() { throw std::invalid_argument("the bank's codes do not match its rows: its index is damaged"); }

void measure(const Target& target, const KnnBank& bank, Values query, Candidate& candidate) {
  candidate =
      measured(candidate.row, target.distance(query, bank.rows + int64_t{candidate.row} * bank.width, bank.width));
}

float tighten(const Target& target, Candidates& list, int64_t k) { return tighten_by(target, list, k, kUpper); }

float tighten_boldly(const Target& target, Candidates& list, int64_t k, float share) {
  return tighten_by(target, list, k, [=](const Candidate& c) {
    return c.lower == c.upper ? c.upper : c.lower + share * (c.upper - c.lower);
  });
}

Candidate keep_nearest(Candidates& list, int64_t k) {
  std::nth_element(list.begin(), list.begin() + k - 1, list.end(), kNearer);
  list.resize(k);
  return list.back();
}

void rerank(const Target& target, const KnnBank& bank, const KnnSearch& search, const std::vector<int>& ids,
            Candidates* lists, int threads) {
  const bool kth_only = !search.indices;
  const int64_t columns = search.columns();
  std::vector<int64_t> ranks(search.count), counts(search.count);
  for (const int query : ids) {
    const int64_t found = lists[query].size();
    ranks[query] = kth_only && found < search.k ? 0 : lesser(found, search.k);
    std::fill_n(search.distances + query * columns, columns, search.at_most);
    if (!kth_only) std::fill_n(search.indices + query * columns, columns, -1);
  }
  const auto for_each_list = [&](auto visit) {
    for_each_query(threads, ids, [&](int64_t query) {
      if (ranks[query]) visit(query, lists[query], ranks[query]);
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

  for_each_list([&](int64_t query, Candidates& list, int64_t rank) {
    const float last = tighten(target, list, rank);
    if (kth_only) {
      search.distances[query] = lesser(last, search.at_most);
      return;
    }
    std::sort(list.begin(), list.end(), kNearer);
    for (int64_t i = 0; i < rank && list[i].upper <= search.at_most; ++i) {
      search.distances[query * columns + i] = list[i].upper, search.indices[query * columns + i] = list[i].row;
    }
  });
}

}  // namespace trajkern::cpu
