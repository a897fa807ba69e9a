// The second pass of a search, for the queries whose bounds decide too little. It measures rows as it meets them, in
// tiles where they are many.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/knn_candidates.h"

namespace trajkern::cpu {

class MeasuredPass {
 public:
  MeasuredPass(const Target& target, const KnnBank& bank, const KnnSearch& search, CodedQuery* queries,
               std::vector<int> ids, int threads)
      : target_(target),
        bank_(bank),
        search_(search),
        queries_(queries),
        threads_(threads),
        ids_(std::move(ids)),
        lists_(search.count, threads),
        last_(search.count, {kInfinity, kInfinity, UINT32_MAX}) {}

  const std::vector<int>& ids() const { return ids_; }

  // Measures the filter's hits in a panel.
  void add(int worker, const uint32_t* rows, uint32_t present, const Hit* hits, int count) {
    TRAJKERN_THREAD_LOCAL(std::vector<int>, whole);
    whole.clear();
    for (const Hit* hit = hits; hit < hits + count; ++hit) {
      const uint32_t near = hit->rows & present;
      if (measuring_cost(near) == kPanel) whole.push_back(hit->query);
      if (measuring_cost(near) < kPanel) measure_rows(worker, hit->query, rows, near);
    }
    add_all(worker, rows, present, whole);
  }

  // Measures a whole panel for some of the queries.
  void add_all(int worker, const uint32_t* rows, uint32_t present, const std::vector<int>& ids) {
    if (bank_.rows.wide || search_.queries.wide) {
      for (const int query : ids) measure_rows(worker, query, rows, present);
    } else if (!ids.empty()) {
      measure_panel(worker, ids, rows, __builtin_popcount(present));
    }
  }

  void merge(int64_t) {
    for_each_query(threads_, ids_, [&](int query) {
      Candidates& list = lists_.gather(query);
      if (static_cast<int64_t>(list.size()) < search_.k) return;
      last_[query] = keep_nearest(list, search_.k);
      queries_[query].threshold = last_[query].upper;
    });
  }

  void answer() {
    for (const int query : ids_) {
      if (lacks_rows(search_, lists_.of(query))) throw_mismatch();
    }
    rerank(target_, bank_, search_, ids_, &lists_.of(0), threads_);
  }

 private:
  Values original(int64_t query) const { return search_.queries + query * bank_.width; }

  void keep(int worker, int query, const Candidate& candidate) {
    if (candidate.upper > queries_[query].threshold || !kNearer(candidate, last_[query])) return;
    Candidates& list = lists_.of(query, worker);
    list.push_back(candidate);
    if (static_cast<int64_t>(list.size()) > list_limit(bank_, search_.k)) keep_nearest(list, search_.k);
  }

  void measure_rows(int worker, int query, const uint32_t* rows, uint32_t near) {
    for (; near; near &= near - 1) {
      Candidate candidate{0, 0, rows[__builtin_ctz(near)]};
      measure(target_, bank_, original(query), candidate);
      keep(worker, query, candidate);
    }
  }

  void measure_panel(int worker, const std::vector<int>& ids, const uint32_t* rows, int count) {
    // So many queries stay in the second cache while a panel's rows pass.
    constexpr int kMostQueries = 24;
    const float *row_values[kPanel], *query_values[kMostQueries];
    float distances[kMostQueries][kPanel];
    for (int i = 0; i < kPanel; ++i) {
      row_values[i] = bank_.rows.floats() + int64_t{rows[lesser(i, count - 1)]} * bank_.width;
    }
    // Blank or frozen inputs give runs of equal rows, which no bound can tell apart, and which need one distance.
    const bool are_equal = std::all_of(row_values + 1, row_values + count, [&](const float* row) {
      return !std::memcmp(row, row_values[0], sizeof(float) * bank_.width);
    });
    for (size_t first = 0; first < ids.size(); first += kMostQueries) {
      const int queries = lesser<size_t>(kMostQueries, ids.size() - first);
      for (int q = 0; q < queries; ++q) query_values[q] = original(ids[first + q]).floats();
      if (!are_equal) target_.panel_distances(query_values, queries, row_values, bank_.width, distances[0]);
      for (int q = 0; q < queries; ++q) {
        const int query = ids[first + q];
        if (are_equal) {
          Candidate candidate{0, 0, rows[0]};
          measure(target_, bank_, original(query), candidate);
          std::fill_n(distances[q], kPanel, candidate.upper);
        }
        const float threshold = queries_[query].threshold;
        // Rows that tie are many where the filter fails, and only those before the k-th can replace it.
        const uint32_t last_row = last_[query].row;
        const auto may_enter = [&](int i) {
          return (!(distances[q][i] >= threshold)) | ((distances[q][i] == threshold) & (rows[i] < last_row));
        };
        int entering = 0;
        for (int i = 0; i < count; ++i) entering += may_enter(i);
        for (int i = 0; entering && i < count; ++i) {
          if (may_enter(i)) keep(worker, query, measured(rows[i], distances[q][i]));
        }
      }
    }
  }

  const Target& target_;
  const KnnBank& bank_;
  const KnnSearch& search_;
  CodedQuery* const queries_;
  const int threads_;
  std::vector<int> ids_;
  WorkerLists lists_;
  std::vector<Candidate> last_;  // each query's k-th so far, so that the rows which only tie with it are not kept
};

}  // namespace trajkern::cpu
