// The first pass of a search. It keeps each candidate's bounds, and measures only the few that end undecided.
#pragma once

#include <cmath>
#include <utility>

#include "cpu/knn_candidates.h"

namespace trajkern::cpu {

// The queries that the first pass has left to the second, with proven thresholds.
struct OpenQueries {
  std::vector<int> filtered;
  std::vector<int> unfiltered;  // for these, the filter costs more than it saves
};

class BoundedPass {
 public:
  // The thresholds are written to `queries`, where the filter reads them.
  BoundedPass(const Target& target, const KnnBank& bank, const KnnSearch& search, CodedQuery* queries,
              std::vector<int> ids, int threads)
      : target_(target),
        bank_(bank),
        search_(search),
        queries_(queries),
        threads_(threads),
        ids_(std::move(ids)),
        lists_(search.count, threads),
        tallies_(threads * search.count) {
    for (const int query : ids_) queries_[query].threshold = search_.at_most;
  }

  const std::vector<int>& ids() const { return ids_; }

  // Takes the filter's hits in a panel, whose rows are those with a bit in `present`.
  void add(int worker, const uint32_t* rows, uint32_t present, const Hit* hits, int count) {
    for (const Hit* hit = hits; hit < hits + count; ++hit) {
      Tally& tally = tallies_[worker * search_.count + hit->query];
      if (tally.overflowed) continue;
      Candidates& list = lists_.of(hit->query, worker);
      const uint32_t near = hit->rows & present;
      tally.cost += measuring_cost(near);
      if (hit->bounded) add_bounded(*hit, rows, near, tally.uppers, list);
      for (uint32_t left = hit->bounded ? 0 : near; left; left &= left - 1) {
        measure(target_, bank_, original(hit->query), list.emplace_back(Candidate{0, 0, rows[__builtin_ctz(left)]}));
      }
      if (static_cast<int64_t>(list.size()) > list_limit(bank_, search_.k)) {
        tighten(target_, list, search_.k);
        tally.overflowed = is_long(list);
      }
    }
  }

  // Ends a look at rows that will be scanned again.
  void keep_only_thresholds() {
    for_each_query(threads_, ids_, [&](int query) {
      Candidates& list = lists_.gather(query);
      lower_threshold(query, list);
      list.clear();
    });
    tallies_.assign(tallies_.size(), {});
  }

  // Ends a segment of about `rows` rows, and gives up the queries whose bounds decide too little.
  void merge(int64_t rows) {
    scanned_ += rows;
    for_each_query(threads_, ids_, [&](int query) {
      Candidates& list = lists_.gather(query);
      lower_threshold(query, list);
      Tally& tally = tallies_[query];
      for (int worker = 1; worker < threads_; ++worker) {
        Tally& other = tallies_[worker * search_.count + query];
        tally.cost += std::exchange(other.cost, 0), tally.overflowed |= other.overflowed;
      }
      tally.overflowed |= is_long(list) || static_cast<int64_t>(list.size()) > 6 * search_.k + 16 + scanned_ / 6;
    });
    std::vector<int> kept;
    for (const int query : ids_) {
      const int64_t cost = std::exchange(tallies_[query].cost, 0);
      if (!tallies_[query].overflowed) kept.push_back(query);
      if (tallies_[query].overflowed)
        give_up(query, tighten(target_, lists_.of(query), search_.k), 3 * cost < 2 * rows);
    }
    ids_ = std::move(kept);
  }

  // Writes the answers, and returns the queries whose answer is not proven.
  OpenQueries answer() {
    std::vector<int> complete;
    for (const int query : ids_) {
      if (lacks_rows(search_, lists_.of(query))) {
        give_up(query, kInfinity, true);
      } else {
        complete.push_back(query);
      }
    }
    rerank(target_, bank_, search_, complete, &lists_.of(0), threads_);
    // Only rows beyond the threshold were dropped, so an answer within it is proven.
    for (const int query : complete) {
      const float kth = search_.distances[(query + 1) * search_.columns() - 1];
      if (kth > queries_[query].threshold) give_up(query, kth, true);
    }
    return open_;
  }

 private:
  // What one worker has seen of one query.
  struct Tally {
    FewLeast uppers;
    int64_t cost = 0;  // of measuring this segment's hits
    bool overflowed = false;
  };

  Values original(int64_t query) const { return search_.queries + query * bank_.width; }

  void add_bounded(const Hit& hit, const uint32_t* rows, uint32_t near, FewLeast& uppers, Candidates& list) const {
    const auto upper_of = [&](int i) { return hit.upper[i] > 0 ? hit.upper[i] : kInfinity; };
    // For a few neighbours, the threshold can follow every row.
    float limit = kInfinity;
    if (search_.k <= FewLeast::kMost) {
      for (uint32_t left = near; left; left &= left - 1) uppers.add(upper_of(__builtin_ctz(left)), search_.k);
      limit = uppers.kth(search_.k);
    }
    Candidate found[kPanel], *next = found;
    for (uint32_t left = near; left; left &= left - 1) {
      const int i = __builtin_ctz(left);
      *next = {hit.lower[i] > 0 ? hit.lower[i] : 0, upper_of(i), rows[i]};
      next += !(hit.lower[i] > limit);
    }
    if (list.capacity() == 0) list.reserve(lesser(bank_.count, 4 * search_.k + 12));  // about what a segment adds
    list.insert(list.end(), found, next);
  }

  bool is_long(const Candidates& list) const {
    const int64_t limit = list_limit(bank_, search_.k);
    return limit < bank_.count && 4 * static_cast<int64_t>(list.size()) > 3 * limit;
  }

  void lower_threshold(int query, Candidates& list) {
    // An estimate's real error has a deviation of about 1 / sqrt(2 width) of its bound. This allows seven of those.
    const float likely_share = lesser(1.f, 0.5f + 2.5f / std::sqrt(static_cast<float>(bank_.width)));
    float& threshold = queries_[query].threshold;
    threshold = lesser(threshold, tighten_boldly(target_, list, search_.k, likely_share));
  }

  void give_up(int query, float threshold, bool filtered) {
    queries_[query].threshold = lesser(threshold, search_.at_most);
    (filtered ? open_.filtered : open_.unfiltered).push_back(query);
    for (int worker = 0; worker < threads_; ++worker) Candidates().swap(lists_.of(query, worker));
  }

  const Target& target_;
  const KnnBank& bank_;
  const KnnSearch& search_;
  CodedQuery* const queries_;
  const int threads_;
  int64_t scanned_ = 0;
  std::vector<int> ids_;
  OpenQueries open_;
  WorkerLists lists_;
  std::vector<Tally> tallies_;  // (threads, queries)
};

}  // namespace trajkern::cpu
