// Filters the bank for a group of queries: their likeliest panels first, for a threshold, then growing segments.
#include <cmath>
#include <numeric>

#include "cpu/knn_candidates.h"

namespace trajkern::cpu {
namespace {

// More queries at once would push their codes out of the cache.
constexpr int64_t kMaxQueries = 1024, kMaxQueryBytes = 1 << 20;
// The most candidates that one thread may hold for a group, unless one query alone needs more.
constexpr int64_t kCandidateBudget = 1 << 23;
constexpr int kSegmentGrowth = 3;

int64_t list_limit(const KnnBank& bank, int64_t k) { return lesser(bank.count, 16 * k + 8192); }

// A row has four times the bytes of its codes. From 1 GiB on, the rows may be on a disk, where it would cost far more.
int few_rows(const KnnBank& bank) { return bank.rows.wide || bank.count * bank.width >= 1 << 28 ? 0 : 5; }

// The part of `search` that is `count` queries from `first` on.
KnnSearch part_of(const KnnSearch& search, int width, int64_t first, int64_t count) {
  const int64_t columns = search.indices ? search.k : 1;
  return {search.queries + first * width,
          count,
          search.k,
          search.distances + first * columns,
          search.indices ? search.indices + first * columns : nullptr,
          search.at_most};
}

bool is_finite(Values values, int count) {
  for (int i = 0; i < count; ++i) {
    if (!std::isfinite(values[i])) return false;
  }
  return true;
}

}  // namespace

class Scan {
 public:
  Scan(const Knn& knn, const KnnSearch& search, int threads, bool bold)
      : knn_(knn),
        target_(knn.target_),
        bank_(knn.bank_),
        search_(search),
        threads_(threads),
        bold_(bold),
        relative_slack_(knn.coder_.relative_slack()),
        few_rows_(few_rows(bank_)),
        codes_(code_buffer_, search.count, (knn.coder_.head() + knn.coder_.tail()) / 4),
        queries_(search.count),
        seeds_(search.count),
        lists_(threads * search.count) {}

  void run() {
    for_each_block(threads_, search_.count, Coder::kBlockRows,
                   [&](int64_t first, int count, int team) { encode_block(first, count, team); });
    for (int query = 0; query < search_.count; ++query) {
      if (queries_[query].tail.stats.reach < kInfinity || is_finite(original(query), bank_.width))
        live_.push_back(query);
    }
    scan_seeds();
    scan_segments();
    for (const int query : live_) {
      if (lists_[query].empty()) throw_mismatch();  // it would pass for a query that is not finite
    }
    rerank(target_, bank_, search_, lists_.data(), threads_);

    // Only rows beyond the threshold were dropped, so an answer within it is proven.
    const int64_t columns = search_.indices ? search_.k : 1;
    for (const int query : live_) {
      if (bold_ && search_.distances[(query + 1) * columns - 1] > queries_[query].threshold) {
        Scan(knn_, part_of(search_, bank_.width, query, 1), threads_, false).run();
      }
    }
  }

 private:
  Values original(int64_t query) const { return search_.queries + query * bank_.width; }

  // Enough panels to hold the k nearest a few times over, unless that is much of the bank.
  int64_t seed_count() const {
    const int64_t wanted = ceil_div(3 * search_.k, kPanel) + 6;
    return bank_.head && 8 * wanted <= bank_.panels() ? wanted : 0;
  }

  void encode_block(int64_t first, int count, int threads) {
    thread_local Buffer<float> buffer;
    const Rows<float> heads(buffer, count, bank_.head);
    Word* codes[Coder::kBlockRows];
    for (int row = 0; row < count; ++row) codes[row] = codes_[first + row];
    const int levels = lesser<int64_t>(target_.query_levels, INT32_MAX / 127 / knn_.coder_.tail());  // sums fit 32 bits
    knn_.coder_.encode(
        threads, count, [&](int row) { return original(first + row); }, levels, codes,
        [&](int row, const CodedQuery& coded, const float* head) {
          queries_[first + row] = coded;
          std::copy_n(head, bank_.head, heads[row]);
        });
    if (seed_count()) choose_seeds(first, count, heads, threads);
  }

  // The panels whose mean distance, going by the heads, is least.
  void choose_seeds(int64_t first, int count, const Rows<float>& heads, int threads) {
    thread_local Buffer<float> buffer;
    const Rows<float> estimates(buffer, count, bank_.panels());
    knn_.centroids_.multiply(
        threads, count, [&](int row) { return heads[row]; },
        [&](int row, int64_t group, const float* dots) {
          const float norm2 = queries_[first + row].norm2;
          for (int i = 0; i < kPanel; ++i) {
            const float estimate = norm2 + knn_.mean_norms2_[group * kPanel + i] - 2 * dots[i];
            estimates[row][group * kPanel + i] = estimate > 0 ? estimate : 0;
          }
        });
    parallel_for(threads, count, [&](int64_t row, int) {
      const int64_t panels = bank_.panels(), wanted = seed_count();
      const float *estimate = estimates[row], limit = target_.kth_smallest(estimate, panels, wanted);
      std::vector<int>& seeds = seeds_[first + row];
      for (int panel = 0; panel < panels; ++panel) {
        if (estimate[panel] <= limit && static_cast<int64_t>(seeds.size()) < wanted) seeds.push_back(panel);
      }
    });
  }

  // Only the thresholds are kept: the segments find these rows again.
  void scan_seeds() {
    if (!seed_count()) return;
    std::vector<std::pair<int, int>> pairs;
    for (const int query : live_) {
      for (const int panel : seeds_[query]) pairs.emplace_back(panel, query);
    }
    std::sort(pairs.begin(), pairs.end());
    std::vector<int> ids, starts;
    for (size_t i = 0; i < pairs.size(); ++i) {
      if (i == 0 || pairs[i].first != pairs[i - 1].first) starts.push_back(i);
      ids.push_back(pairs[i].second);
    }
    starts.push_back(pairs.size());
    parallel_for(threads_, starts.size() - 1, [&](int64_t i, int worker) {
      scan_panel(pairs[starts[i]].first, &ids[starts[i]], starts[i + 1] - starts[i], worker);
    });
    merge_lists();
    for (const int query : live_) lists_[query].clear();
  }

  // Stretches of panels are visited with a stride, so that the early ones are a fair sample of the ordered bank.
  void scan_segments() {
    const int64_t panels = bank_.panels(), length = std::clamp<int64_t>(panels / (128 * threads_), 1, 16);
    const int64_t stretches = ceil_div(panels, length);
    int64_t stride = stretches * 5 / 8;
    while (std::gcd(stride, stretches) != 1) ++stride;
    int64_t end = greater<int64_t>(threads_, ceil_div(2 * search_.k, length * kPanel));
    for (int64_t first = 0; first < stretches; first = end, end *= kSegmentGrowth) {
      if (3 * end > 2 * stretches) end = stretches;
      parallel_for(threads_, end - first, [&](int64_t i, int worker) {
        const int64_t start = (first + i) * stride % stretches * length;
        for (int64_t panel = start; panel < lesser(start + length, panels); ++panel) {
          scan_panel(panel, live_.data(), live_.size(), worker);
        }
      });
      merge_lists();
    }
  }

  void scan_panel(int64_t panel, const int* ids, int count, int worker) {
    const int head_words = knn_.coder_.head() / 4, tail_words = knn_.coder_.tail() / 4;
    const CodedPanel coded{bank_.heads + panel * head_words * kPanel,
                           bank_.tails + panel * tail_words * kPanel,
                           head_words,
                           tail_words,
                           bank_.stats + panel,
                           relative_slack_,
                           few_rows_};
    const uint32_t present = ~0u >> (kPanel - lesser<int64_t>(bank_.count - panel * kPanel, kPanel));
    const uint32_t* rows = &knn_.order_[panel * kPanel];
    thread_local Buffer<Hit> buffer;
    Hit* hits = buffer.reserve(count);
    const Hit* end = hits + target_.filter(coded, queries_.data(), ids, count, hits);
    for (const Hit* hit = hits; hit < end; ++hit) {
      Candidates& list = lists_[worker * search_.count + hit->query];
      for (uint32_t left = hit->rows & present; left; left &= left - 1) {
        const int i = __builtin_ctz(left);
        if (hit->bounded) {
          const float lower = hit->lower[i], upper = hit->upper[i];
          list.push_back({lower > 0 ? lower : 0, upper > 0 ? upper : kInfinity, rows[i]});
        } else {
          measure(target_, bank_, original(hit->query), list.emplace_back(Candidate{0, 0, rows[i]}));
        }
      }
      if (static_cast<int64_t>(list.size()) > list_limit(bank_, search_.k)) shorten(hit->query, list);
    }
  }

  bool is_long(const Candidates& list) const {
    const int64_t limit = list_limit(bank_, search_.k);
    return limit < bank_.count && 4 * static_cast<int64_t>(list.size()) > 3 * limit;
  }

  float shorten(int query, Candidates& list) const {
    const float threshold = tighten(target_, list, search_.k);
    return is_long(list) ? keep_nearest(target_, bank_, original(query), list, search_.k) : threshold;
  }

  // Gathers each query's candidates in the first worker's list, and lowers its threshold.
  void merge_lists() {
    // An estimate's real error has a deviation of about 1 / sqrt(2 width) of its bound. This allows seven of those.
    const float likely_share = lesser(1.f, 0.5f + 2.5f / std::sqrt(static_cast<float>(bank_.width)));
    parallel_for(threads_, live_.size(), [&](int64_t i, int) {
      const int query = live_[i];
      Candidates& merged = lists_[query];
      for (int worker = 1; worker < threads_; ++worker) {
        Candidates& list = lists_[worker * search_.count + query];
        merged.insert(merged.end(), list.begin(), list.end());
        list.clear();
      }
      float& threshold = queries_[query].threshold;
      if (bold_) threshold = lesser(threshold, tighten_boldly(target_, merged, search_.k, likely_share));
      if (!bold_ || is_long(merged)) threshold = lesser(threshold, shorten(query, merged));
    });
  }

  const Knn& knn_;
  const Target& target_;
  const KnnBank& bank_;
  const KnnSearch search_;
  const int threads_;
  const bool bold_;
  const float relative_slack_;
  const int few_rows_;
  Buffer<Word> code_buffer_;
  const Rows<Word> codes_;
  std::vector<CodedQuery> queries_;
  std::vector<int> live_;  // the finite queries
  std::vector<std::vector<int>> seeds_;
  std::vector<Candidates> lists_;  // (threads, queries)
};

void Knn::run(const KnnSearch& search, int threads) const {
  const int64_t most = lesser(kMaxQueries, greater<int64_t>(Coder::kBlockRows, kMaxQueryBytes / bank_.width));
  const int64_t groups =
      ceil_div(search.count, std::clamp<int64_t>(kCandidateBudget / list_limit(bank_, search.k), 1, most));
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = search.count * group / groups, count = search.count * (group + 1) / groups - first;
    const int team = threads_for(threads, 0.25 * count * bank_.count * bank_.width);
    Scan(*this, part_of(search, bank_.width, first, count), team, true).run();
  }
  for (int64_t i = 0; i < search.count * (search.indices ? search.k : 1); ++i) {
    if (!(search.distances[i] > search.at_most)) continue;
    search.distances[i] = search.at_most;
    if (search.indices) search.indices[i] = -1;
  }
}

}  // namespace trajkern::cpu
