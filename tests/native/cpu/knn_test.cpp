#include <algorithm>
#include <numeric>

#include "bank.h"
#include "checks.h"

namespace trajkern::cpu::test {
namespace {

constexpr double kTolerance = 2e-5;

struct Case {
  Kind kind;
  int rows, width, head, queries;
  std::vector<int> ks;
  bool fitted = false;
};

struct Found {
  std::vector<float> distances;
  std::vector<int64_t> indices;
};

Found search(const Knn& knn, const Matrix& queries, int k, bool kth_only, int threads, float at_most = kInfinity) {
  Found found{std::vector<float>(queries.rows * (kth_only ? 1 : k), -1),
              std::vector<int64_t>(kth_only ? 0 : queries.rows * k, -2)};
  knn.run(
      {queries.values(), queries.rows, k, found.distances.data(), kth_only ? nullptr : found.indices.data(), at_most},
      threads);
  return found;
}

// One query's answer in float64.
struct Exact {
  std::vector<double> distances;
  std::vector<int> nearest;

  Exact(const Matrix& rows, const Matrix& query) : distances(rows.rows), nearest(rows.rows) {
    for (int row = 0; row < rows.rows; ++row) {
      for (int i = 0; i < rows.width; ++i) {
        const double gap = rows(row, i) - query(0, i);
        distances[row] += gap * gap;
      }
    }
    std::iota(nearest.begin(), nearest.end(), 0);
    if (!finite()) return;
    std::stable_sort(nearest.begin(), nearest.end(), [&](int a, int b) { return distances[a] < distances[b]; });
  }

  bool finite() const { return std::isfinite(distances[0]); }
};

void check_query(Checker& check, const Exact& exact, const float* distances, const int64_t* indices, int k, Kind kind) {
  for (int i = 0; i < k; ++i) {
    if (!exact.finite()) {
      check.that(std::isnan(distances[i]) && indices[i] == -1, "a query that is not finite gets NaN and -1");
      continue;
    }
    const bool exists = indices[i] >= 0 && indices[i] < static_cast<int64_t>(exact.nearest.size());
    check.near(distances[i], exact.distances[exact.nearest[i]], kTolerance, "the distance at this rank");
    check.near(distances[i], exists ? exact.distances[indices[i]] : kNan, kTolerance, "the distance to this index");
    check.that(i == 0 || std::pair(distances[i - 1], indices[i - 1]) < std::pair(distances[i], indices[i]),
               "results ascend");
    // These distances are whole numbers, so float32 has the same ties as float64.
    if (kind == kFewValues) check.that(indices[i] == exact.nearest[i], "ties go to the lower index");
  }
}

void run(Checkers& checkers, const Case& c) {
  // The last query is also the bank's first row, so its distance must be exactly 0.
  const Matrix data = draw(c.kind, c.queries + c.rows - 1, c.width), rows = data.slice(c.queries - 1, c.rows);
  Matrix queries = data.slice(0, c.queries);
  if (c.queries > 4) queries.set(1, c.width - 1, kNan), queries.set(3, 0, -kInfinity);
  const Matrix first_query = queries.slice(0, 1);
  const Layout layout(rows, c.head, c.fitted);
  std::vector<Exact> exact;
  for (int query = 0; query < c.queries; ++query) exact.emplace_back(rows, queries.slice(query, 1));

  for (Checker& check : checkers) {
    const EncodedBank bank(check.target, rows, layout, c.fitted ? 1 : 3);
    for (const int k : c.ks) {
      check.context = describe(c.kind, {c.rows, c.width, c.head, c.queries, k});
      const Found top = search(bank.knn(), queries, k, false, 1);
      std::vector<float> last(c.queries);
      for (int query = 0; query < c.queries; ++query) {
        check_query(check, exact[query], &top.distances[query * k], &top.indices[query * k], k, c.kind);
        last[query] = top.distances[query * k + k - 1];
      }
      const auto check_same = [&](const Matrix& some, bool kth_only, int threads, const char* claim) {
        const Found found = search(bank.knn(), some, k, kth_only, threads);
        check.same(found.distances, kth_only ? last : top.distances, 0, claim);
        if (!kth_only) check.same(found.indices, top.indices, 0, claim);
      };
      check_same(queries, false, 3, "threads change nothing");
      check_same(queries, true, k % 2 ? 3 : 1, "the k-th alone is the last of the top k");
      check_same(first_query, false, 3, "a query alone gets the same top k");
      check_same(first_query, true, 1, "a query alone gets the same k-th");

      // The first query's middle neighbour is at exactly this distance, and must stay.
      const float radius = top.distances[k / 2];
      Found within = top;
      for (size_t i = 0; i < within.distances.size(); ++i) {
        if (within.distances[i] > radius) within.distances[i] = radius, within.indices[i] = -1;
      }
      for (float& distance : last) distance = distance > radius ? radius : distance;
      const Found found = search(bank.knn(), queries, k, false, 3, radius);
      check.same(found.distances, within.distances, 0, "at_most clips the distances");
      check.same(found.indices, within.indices, 0, "at_most drops the farther rows");
      check.same(search(bank.knn(), queries, k, true, 1, radius).distances, last, 0, "at_most clips the k-th");
    }
  }
}

}  // namespace

void test_knn(Checkers& checkers) {
  for (int kind = 0; kind < kKinds; ++kind) {
    run(checkers, {Kind(kind), 333, 45, 0, 7, {1, 38}});
    run(checkers, {Kind(kind), 205, 39, 32, 7, {1, 38}});
  }
  // Each number of rows in a tile, and widths on both sides of every vector's length.
  for (int size = 1; size <= 17; ++size) run(checkers, {kNormal, 4 * size - 3, size, 0, size, {1, 4 * size - 3}});
  const Case cases[] = {
      {kNormal, 33, 33, 32, 2, {33}},                 // a tail of one
      {kNormal, 40, 290, 160, 3, {5}},                // the reflection's sums are cut in pieces
      {kNormal, 9, 4200, 0, 2, {3}},                  // so is a distance's
      {kNormal, 70, 5, 0, 1100, {2}},                 // several groups of queries
      {kClustered, 2100, 41, 32, 27, {1, 10}, true},  // panels enough for seeds, and work enough for threads
      {kHeavyTails, 1900, 35, 32, 20, {4}},           // seeds that say little
      {kTwoTightGroups, 17'011, 6, 0, 13, {3}},       // more candidates than a list holds
      {kFewValues, 17'011, 1, 0, 2, {6}},             // all of them tied
      {kTwoTightGroups, 1500, 75, 32, 8, {1, 9}},     // measured in tiles where the filter hits
      {kNearlyEqual, 100, 2011, 0, 8, {2}},           // a tile's sums are cut in pieces
      {kNormal, 4801, 251, 0, 2, {7}},                // work enough for threads with one query
  };
  for (const Case& c : cases) run(checkers, c);
}

}  // namespace trajkern::cpu::test
