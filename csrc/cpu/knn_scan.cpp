// Filters the bank for a group of queries: their likeliest panels first, for a threshold, then growing segments.
#include <cmath>
#include <iterator>
#include <numeric>

#include "cpu/knn_bounded.h"
#include "cpu/knn_measured.h"

namespace trajkern::cpu {
namespace {

// More queries at once would push their codes out of the cache.
constexpr int64_t kMaxQueries = 1024, kMaxQueryBytes = 1 << 20;
// The most candidates that one thread may hold for a group, unless one query alone needs more.
constexpr int64_t kCandidateBudget = 1 << 23;
constexpr int64_t kCachedValues = 1 << 22;
constexpr int kSegmentGrowth = 3;

// A row has four times the bytes of its codes. From 1 GiB on, the rows may be on a disk, where it would cost far more.
int few_rows(const KnnBank& bank) { return bank.rows.wide || bank.count * bank.width >= 1 << 28 ? 0 : 5; }

// Wider bounds leave more rows to measure. That outweighs the quicker product where k is a large share of the bank, or
// where so few queries wait for the memory anyway.
int run_words(const KnnBank& bank, const KnnSearch& search) {
  return 400 * search.k > bank.count || search.count < 3 ? kShortRun : kLongRun;
}

// Covers the rounding of two squared norms and of a measured distance, as a share of those norms. On any instruction
// set, a float32 sum of `add_squares` has at most `terms` terms, and 13 more roundings.
float norm_slack(int width) {
  const int terms = lesser(60, width / 16);
  return (2 * (terms + 13) + 22) * 0x1p-24f;
}

// The other roundings are a share of |q||r|, so they count as an error of the query. As a share of the squared norms,
// they would swamp the bounds of a query that is far longer than the rows.
void allow_for_rounding(CodedQuery& query, float share) {
  const float error = share * std::sqrt(query.norm2);
  for (CodedQuery::Part* part : {&query.head, &query.tail}) part->stats.error += error, part->stats.reach += error;
}

// The part of `search` that is `count` queries from `first` on.
KnnSearch part_of(const KnnSearch& search, int width, int64_t first, int64_t count) {
  const int64_t columns = search.columns();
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
  Scan(const Knn& knn, const KnnSearch& search, int threads)
      : knn_(knn),
        target_(knn.target_),
        bank_(knn.bank_),
        search_(search),
        threads_(threads),
        relative_slack_(norm_slack(bank_.width)),
        few_rows_(few_rows(bank_)),
        run_words_(run_words(bank_, search)),
        words_((knn.coder_.head() + knn.coder_.tail()) / 4),
        codes_(code_buffer_, search.count, target_.recode_query ? recoded_words(words_, run_words_) : words_),
        queries_(search.count),
        seeds_(search.count) {}

  void run() {
    for_each_block(threads_, search_.count, Coder::kBlockRows,
                   [&](int64_t first, int count, int team) { encode_block(first, count, team); });
    const int64_t columns = search_.columns();
    std::vector<int> finite;
    for (int query = 0; query < search_.count; ++query) {
      if (queries_[query].tail.stats.reach < kInfinity || is_finite(original(query), bank_.width)) {
        finite.push_back(query);
        continue;
      }
      std::fill_n(search_.distances + query * columns, columns, kNan);
      if (search_.indices) std::fill_n(search_.indices + query * columns, columns, -1);
    }
    BoundedPass first(target_, bank_, search_, queries_.data(), finite, threads_);
    scan_seeds(first);
    filter_bank(first);
    const OpenQueries open = first.answer();
    if (!open.filtered.empty()) {
      MeasuredPass pass(target_, bank_, search_, queries_.data(), open.filtered, threads_);
      filter_bank(pass);
      pass.answer();
    }
    if (!open.unfiltered.empty()) measure_bank(open.unfiltered);
  }

 private:
  Values original(int64_t query) const { return search_.queries + query * bank_.width; }

  // Blank inputs give equal queries, which often defeat the filter, so each is searched once.
  void measure_bank(std::vector<int> ids) {
    const auto compare = [&](int a, int b) {
      return std::memcmp(original(a).data, original(b).data, size_t{search_.queries.wide ? 8u : 4u} * bank_.width);
    };
    std::sort(ids.begin(), ids.end(), [&](int a, int b) { return compare(a, b) < 0; });
    std::vector<int> distinct;
    std::unique_copy(ids.begin(), ids.end(), std::back_inserter(distinct),
                     [&](int a, int b) { return !compare(a, b); });

    MeasuredPass pass(target_, bank_, search_, queries_.data(), distinct, threads_);
    scan_segments(pass, [&](int64_t first, int64_t end, int worker) {
      for (int64_t panel = first; panel < end; ++panel) {
        uint32_t rows[kPanel];  // in their own order, which is quicker to read
        std::iota(rows, rows + kPanel, panel * kPanel);
        pass.add_all(worker, rows, present_rows(panel), pass.ids());
      }
    });
    pass.answer();

    const int64_t columns = search_.columns();
    for (size_t i = 1; i < ids.size(); ++i) {
      if (compare(ids[i - 1], ids[i])) continue;
      std::copy_n(search_.distances + ids[i - 1] * columns, columns, search_.distances + ids[i] * columns);
      if (search_.indices)
        std::copy_n(search_.indices + ids[i - 1] * columns, columns, search_.indices + ids[i] * columns);
    }
  }

  // Enough panels to hold the k nearest a few times over, unless that is much of the bank.
  int64_t seed_count() const {
    const int64_t wanted = ceil_div(3 * search_.k, kPanel) + 6;
    return bank_.head && 8 * wanted <= bank_.panels() ? wanted : 0;
  }

  void encode_block(int64_t first, int count, int threads) {
    TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
    const Rows<float> heads(buffer, count, bank_.head);
    TRAJKERN_THREAD_LOCAL(Buffer<Word>, scratch_buffer);
    const Rows<Word> scratch(scratch_buffer, target_.recode_query ? count : 0, words_);
    Word* codes[Coder::kBlockRows];
    for (int row = 0; row < count; ++row) codes[row] = target_.recode_query ? scratch[row] : codes_[first + row];
    const int levels = lesser<int64_t>(target_.query_levels, INT32_MAX / 127 / knn_.coder_.tail());  // sums fit 32 bits
    knn_.coder_.encode(
        threads, count, [&](int row) { return original(first + row); }, levels, codes,
        [&](int row, const CodedQuery& coded, const float* rotated) {
          CodedQuery& query = queries_[first + row] = coded;
          std::copy_n(rotated, bank_.head, heads[row]);
          if (target_.recode_query) {
            Word* words = codes_[first + row];
            target_.recode_query(rotated, bank_.head, run_words_, query.head, words);
            target_.recode_query(rotated + bank_.head, knn_.coder_.tail(), run_words_, query.tail,
                                 words + recoded_words(bank_.head / 4, run_words_));
          }
          allow_for_rounding(query, knn_.coder_.relative_slack());
        });
    if (seed_count()) choose_seeds(first, count, heads, threads);
  }

  // The panels whose mean distance, going by the heads, is least.
  void choose_seeds(int64_t first, int count, const Rows<float>& heads, int threads) {
    TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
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
  void scan_seeds(BoundedPass& pass) {
    if (!seed_count()) return;
    std::vector<std::pair<int, int>> pairs;
    for (const int query : pass.ids()) {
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
      filter_panel(pass, pairs[starts[i]].first, &ids[starts[i]], starts[i + 1] - starts[i], worker);
    });
    pass.keep_only_thresholds();
  }

  // Calls visit(first, end, worker) for stretches of panels. They are taken with a stride, so that the early ones are a
  // fair sample of the ordered bank.
  template <class Pass, class Visit>
  void scan_segments(Pass& pass, Visit visit) {
    const int64_t panels = bank_.panels();
    const int64_t length = std::clamp<int64_t>(panels / (128 * threads_), 1, 16) * (search_.count == 1 ? kStreams : 1);
    const int64_t stretches = ceil_div(panels, length);
    int64_t stride = stretches * 5 / 8;
    while (std::gcd(stride, stretches) != 1) ++stride;
    int64_t end = greater<int64_t>(threads_, ceil_div(2 * search_.k, length * kPanel));
    for (int64_t first = 0; first < stretches && !pass.ids().empty(); first = end, end *= kSegmentGrowth) {
      if (3 * end > 2 * stretches) end = stretches;
      parallel_for(threads_, end - first, [&](int64_t i, int worker) {
        const int64_t start = (first + i) * stride % stretches * length;
        visit(start, lesser(start + length, panels), worker);
      });
      pass.merge((end - first) * length * kPanel);
    }
  }

  template <class Pass>
  void filter_bank(Pass& pass) {
    scan_segments(pass, [&](int64_t first, int64_t end, int worker) {
      if (search_.count == 1) return filter_alone(pass, first, end, worker);
      for (int64_t panel = first; panel < end; ++panel) {
        filter_panel(pass, panel, pass.ids().data(), pass.ids().size(), worker);
      }
    });
  }

  template <class Pass>
  void filter_panel(Pass& pass, int64_t panel, const int* ids, int count, int worker) {
    TRAJKERN_THREAD_LOCAL(Buffer<Hit>, buffer);
    Hit* hits = buffer.reserve(count);
    const int found = target_.filter(coded(panel), queries_.data(), ids, count, hits);
    pass.add(worker, &knn_.order_[panel * kPanel], present_rows(panel), hits, found);
  }

  template <class Pass>
  void filter_alone(Pass& pass, int64_t first, int64_t end, int worker) {
    const int64_t apart = ceil_div(end - first, kStreams);
    for (int64_t start = first; start < first + apart; ++start) {
      CodedPanel panels[kStreams];
      Hit hits[kStreams];
      const int count = ceil_div(end - start, apart);
      for (int i = 0; i < count; ++i) panels[i] = coded(start + i * apart), hits[i].query = 0;
      target_.filter_alone(panels, count, queries_[0], few_rows_, hits);
      for (int i = 0; i < count; ++i) {
        const int64_t panel = start + i * apart;
        if (hits[i].rows) pass.add(worker, &knn_.order_[panel * kPanel], present_rows(panel), hits + i, 1);
      }
    }
  }

  CodedPanel coded(int64_t panel) const {
    const int head_words = knn_.coder_.head() / 4, tail_words = knn_.coder_.tail() / 4;
    return {bank_.heads + panel * head_words * kPanel,
            bank_.tails + panel * tail_words * kPanel,
            head_words,
            tail_words,
            run_words_,
            bank_.stats + panel,
            relative_slack_};
  }

  // A bit for each row of a panel, of which the last may be short.
  uint32_t present_rows(int64_t panel) const {
    return ~0u >> (kPanel - lesser<int64_t>(bank_.count - panel * kPanel, kPanel));
  }

  const Knn& knn_;
  const Target& target_;
  const KnnBank& bank_;
  const KnnSearch search_;
  const int threads_;
  const float relative_slack_;
  const int few_rows_, run_words_, words_;
  Buffer<Word> code_buffer_;
  const Rows<Word> codes_;
  std::vector<CodedQuery> queries_;
  std::vector<std::vector<int>> seeds_;
};

void Knn::run(const KnnSearch& search, int threads) const {
  const int64_t values = bank_.count * bank_.width;
  threads = threads_for(threads, 0.25 * search.count * values);
  int64_t most = lesser(kMaxQueries, greater<int64_t>(Coder::kBlockRows, kMaxQueryBytes / bank_.width));
  // A small bank stays in the cache, so each thread can search it for its own queries, and never waits for another.
  const bool apart = values <= kCachedValues && search.count >= int64_t{Coder::kBlockRows} * threads;
  if (apart) most = Coder::kBlockRows;
  const int64_t groups =
      ceil_div(search.count, std::clamp<int64_t>(kCandidateBudget / list_limit(bank_, search.k), 1, most));
  parallel_for(apart ? threads : 1, groups, [&](int64_t group, int) {
    const int64_t first = search.count * group / groups, count = search.count * (group + 1) / groups - first;
    Scan(*this, part_of(search, bank_.width, first, count), apart ? 1 : threads).run();
  });
}

}  // namespace trajkern::cpu
