// Turns rows of the bank, and queries, into the codes that the filter multiplies.
#pragma once

#include "cpu/matrix.h"

namespace trajkern::cpu {

// Centres a vector, and reflects it so that its leading principal components become its first `head` entries.
// Head and tail are then rotated and rounded apart.
class Coder {
 public:
  static constexpr int kBlockRows = 48;

  // `mirror` (width, head) has orthonormal columns W, and the reflection is I - 2 W W^T. `head` is a multiple of
  // kPanel.
  Coder(const Target& target, int width, int head, Values centre, const float* mirror);

  static int tail_size(int width, int head) { return round_up(width - head, kMaxLanes); }
  int head() const { return head_; }
  int tail() const { return tail_size(width_, head_); }
  // Covers the rounding of all that is done here, in a dot product, as a share of the two norms' product.
  float relative_slack() const;

  // Encodes the vectors source(0) to source(count - 1), and calls take(i, coded, rotated head) for each, in order.
  // Vector i's codes go to `codes[i]`.
  void encode(int threads, int count, const std::function<Values(int)>& source, int levels, Word* const* codes,
              const std::function<void(int, const CodedQuery&, const float*)>& take) const;

 private:
  void reflect(int threads, int count, const Rows<float>& vectors) const;

  const Target& target_;
  int width_, head_;
  Values centre_;
  PackedMatrix onto_mirror_, from_mirror_;
};

}  // namespace trajkern::cpu
