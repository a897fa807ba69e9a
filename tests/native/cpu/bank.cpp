#include "bank.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace trajkern::cpu::test {
namespace {

// By Gram-Schmidt in float64.
void fill_with_orthonormal_columns(Matrix& matrix, Random& random) {
  using Column = std::vector<double>;
  const auto dot = [](const Column& a, const Column& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.);
  };
  std::vector<Column> columns(matrix.width, Column(matrix.rows));
  for (int j = 0; j < matrix.width; ++j) {
    Column& column = columns[j];
    for (double& value : column) value = random.normal();
    for (int earlier = 0; earlier < j; ++earlier) {
      const double along = dot(column, columns[earlier]);
      for (int i = 0; i < matrix.rows; ++i) column[i] -= along * columns[earlier][i];
    }
    const double norm = std::sqrt(dot(column, column));
    for (int i = 0; i < matrix.rows; ++i) matrix.set(i, j, column[i] /= norm);
  }
}

// So that whatever `encode_bank` leaves unwritten shows.
template <class T>
std::vector<T> garbage(int64_t count) {
  std::vector<T> memory(count);
  if (count) std::memset(memory.data(), 0xff, count * sizeof(T));
  return memory;
}

}  // namespace

Layout::Layout(const Matrix& rows, int head, bool fitted) : centre(rows.mean()), mirror(rows.width, head) {
  for (int cluster = 0; cluster < kClusters; ++cluster) {
    for (int64_t row = cluster; row < rows.rows; row += kClusters) order.push_back(row);
  }
  if (fitted) {
    for (int j = 0; j < head; ++j) mirror.set(j, j, 1);  // only flips the signs of the first axes
    return;
  }
  Random random(head);
  fill_with_orthonormal_columns(mirror, random);
  for (int64_t i = 1; i < rows.rows; ++i) std::swap(order[i], order[random.bits() % (i + 1)]);
}

EncodedBank::EncodedBank(const Target& target, const Matrix& rows, const Layout& layout, int threads) {
  const int head = layout.mirror.width;
  const int64_t panels = ceil_div(rows.rows, kPanel);
  heads_ = garbage<Word>(panels * head / 4 * kPanel);
  tails_ = garbage<Word>(panels * Coder::tail_size(rows.width, head) / 4 * kPanel);
  stats_ = garbage<PanelStats>(panels);
  centroids_ = garbage<float>(panels * (head + 1));
  const KnnBank bank{
      rows.rows,           rows.width,    head,          rows.values(), layout.centre.values(), layout.mirror.floats(),
      layout.order.data(), heads_.data(), tails_.data(), stats_.data(), centroids_.data()};
  encode_bank(target, bank, threads);
  knn_ = std::make_unique<Knn>(target, bank);
}

}  // namespace trajkern::cpu::test
